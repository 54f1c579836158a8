"""Resampling of images, and the operators of object detection."""

import functools
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax.op import image, vision
from tvm.topi import testing

from benchmarks.catalogue.rows import Accuracy, Edges, Input, Row, given, in_torch, uniform

EXACT, EACH, OVERALL = Accuracy
_IMAGE = ("n", 2, 7, 9)


def _resize(method: str, mode: str, shape: Any, size: tuple[int, ...]) -> Row:
    resize, options = image.resize2d if len(size) == 2 else image.resize3d, {}
    if mode == "nearest":
        options = {"coordinate_transformation_mode": "asymmetric", "rounding_method": "floor"}
    twin = in_torch(lambda torch, x: torch.nn.functional.interpolate(x, size, mode=mode))
    function = functools.partial(resize, size=size, method=method, **options)
    if mode == "nearest":
        return Row(function, twin, [shape])
    # Whether an infinity with a weight of 0 makes a NaN differs between PyTorch's own kernels.
    return Row(function, twin, [shape], OVERALL, Edges.NONE)


def _grid_sample(method: str, padding: str) -> Row:
    def twin(torch: Any, x: Any, grid: Any) -> Any:
        return torch.nn.functional.grid_sample(x, grid.permute(0, 2, 3, 1), method, padding, False)

    function = functools.partial(image.grid_sample, method=method, padding_mode=padding)
    grid = Input(("n", 2, 5, 6), uniform(-1.3, 1.3))
    return Row(function, in_torch(twin), [_IMAGE, grid], OVERALL, Edges.NONE)


def _affine_grid(torch: Any, matrices: Any) -> Any:
    grid = torch.nn.functional.affine_grid(matrices, [len(matrices), 1, 5, 6], True)
    return grid.permute(0, 3, 1, 2)


def _decoded(logits: np.ndarray, offsets: np.ndarray, anchors: np.ndarray) -> list[np.ndarray]:
    offsets, size = offsets.reshape(len(offsets), 6, 4), anchors[..., 2:] - anchors[..., :2]
    centre = anchors[..., :2] + size / 2 + offsets[..., :2] * size
    half = np.exp(offsets[..., 2:]) * size / 2
    corners = np.concatenate([(centre - half)[..., ::-1], (centre + half)[..., ::-1]], -1)
    return [corners, np.exp(logits) / np.exp(logits).sum(1, keepdims=True)]


def _all_classes(boxes: relax.Var, scores: relax.Var) -> relax.Expr:
    limits = relax.const(3, "int64"), *(relax.const(x, boxes.ty.dtype) for x in (0.5, 0.125))
    return vision.all_class_non_max_suppression(boxes, scores, *limits)


# The first two boxes overlap almost wholly, and their areas are past float16's range.
_BOXES = [[0, 0, 400, 400], [0, 8, 400, 408], [512, 512, 600, 600], [0, 512, 64, 600]]
_SCORES = [0.5, 0.75, 0.25, 0.0625]
_DETECTIONS = given([[[0, score, *box] for score, box in zip(_SCORES, _BOXES, strict=True)]], None)
_REGIONS = given([[0, 1, 1, 6, 5], [1, 0.5, 2, 8, 6.5], [1, 3, 3, 3, 3]], None)

# PyTorch has none of the last six, so they are compared with the NumPy of TVM's own tests.
ROWS: dict[str, Row] = {
    "resize2d_nearest": _resize("nearest_neighbor", "nearest", _IMAGE, (14, 20)),
    "resize2d_linear": _resize("linear", "bilinear", _IMAGE, (12, 5)),
    "resize2d_cubic": _resize("cubic", "bicubic", _IMAGE, (12, 5)),
    "resize3d": _resize("linear", "trilinear", ("n", 2, 3, 4, 5), (5, 3, 8)),
    "grid_sample": _grid_sample("bilinear", "zeros"),
    "grid_sample_nearest": _grid_sample("nearest", "reflection"),
    "grid_sample_bicubic": _grid_sample("bicubic", "border"),
    "affine_grid": Row(
        lambda x: image.affine_grid(x, (5, 6)),
        in_torch(_affine_grid),
        [("n", 2, 3)],
        OVERALL,
        Edges.NONE,
        empty="",
    ),
    "multibox_transform_loc": Row(
        vision.multibox_transform_loc,
        _decoded,
        [("n", 3, 6), ("n", 24), (1, 6, 4)],
        OVERALL,
        Edges.NONE,
    ),
    "all_class_non_max_suppression": Row(
        _all_classes,
        lambda *_: [np.array([[0, 0, 1], [0, 0, 2]]), np.array([2])],
        [given([_BOXES], None), given([[_SCORES]], None)],
        edges=Edges.NONE,
        refused="float64",
        on_cuda=False,
    ),
    "roi_align": Row(
        lambda x, regions: vision.roi_align(x, regions, (2, 3), 1.0, 2),
        lambda x, regions: testing.roi_align_nchw_python(x, regions, (2, 3), 1.0, 2),
        [(2, 3, 7, 9), _REGIONS],
        OVERALL,
        Edges.NONE,
    ),
    "roi_pool": Row(
        lambda x, regions: vision.roi_pool(x, regions, (2, 2), 1.0),
        lambda x, regions: testing.roi_pool_nchw_python(x, regions, 2, 1.0),
        [(2, 3, 7, 9), _REGIONS],
        edges=Edges.NONE,
    ),
    "get_valid_counts": Row(
        lambda x: vision.get_valid_counts(x, 0.3),
        lambda x: testing.get_valid_counts_python(x, 0.3),
        [_DETECTIONS],
        edges=Edges.NONE,
    ),
    "non_max_suppression": Row(
        vision.non_max_suppression,
        testing.non_max_suppression_python,
        [_DETECTIONS, given([4], "int32"), given([[0, 1, 2, 3]], "int32")],
        edges=Edges.NONE,
        refused="float64",
        on_cuda=False,
    ),
}
