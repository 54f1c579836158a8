"""ONNX and torch.export files."""

import pytest
from onnx import TensorProto, helper


def onnx_model(op):
    x = helper.make_tensor_value_info("input.1", TensorProto.FLOAT, ["batch", "length", 8])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [8, "length", "batch"])
    graph = helper.make_graph([helper.make_node(op, ["input.1"], ["y"])], "graph", [x], [y])
    return helper.make_model(graph).SerializeToString()


def test_onnx(cli, write):
    file = write("Mon modèle.ONNX", onnx_model("Transpose"))
    run = cli("bench", file, "--device", "llvm", "--shape", "batch=3", "--rounds", 1, "--json")
    assert run.json["functions"][0]["sizes"] == {"batch": 3, "length": 64} and not run.err


def test_onnx_that_is_cut_short_or_unsupported(cli, write):
    cli("report", write("a.onnx", onnx_model("Transpose")[:-9])).refused("a.onnx", "cut short")
    cli("report", write("a.onnx", onnx_model("Nonsense"))).refused("cannot import", "Nonsense")


@pytest.mark.slow
def test_pt2(cli, write, tmp_path):
    torch = pytest.importorskip("torch")
    file, dynamic = tmp_path / "model.pt2", ({0: torch.export.Dim("batch")},)
    program = torch.export.export(
        torch.nn.Linear(4, 3), (torch.ones(2, 4),), dynamic_shapes=dynamic
    )
    torch.export.save(program, file)
    run = cli("check", write("Mon modèle.PT2", file.read_bytes()), "--device", "llvm")
    assert run.status == 0 and "main: the same as stock in 3 runs" in run.out
    cli("report", write("cut.pt2", file.read_bytes()[:-50])).refused("cut.pt2", "cut short")
    torch.save({"weight": torch.ones(2)}, file)
    cli("report", file).refused("model.pt2", "torch.export.save")
