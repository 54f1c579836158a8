import pytest
import tvm
from tvm import relax, tirx

from tests.autotune.helpers import scale, transpose
from tvm_passes.autotune import Sample, shapes, targets, tasks


def extract(mod, given=(), names=None):
    return tasks.extract(tasks.as_module(mod, targets.resolve("llvm")), given, names)


def two_softmaxes():
    builder = relax.BlockBuilder()
    sizes = {name: tirx.Var(name, "int64") for name in ("n", "m")}
    x, y = (relax.Var(k, relax.TensorType((n, 8), "float32")) for k, n in sizes.items())
    with builder.function("main", [x, y]):
        with builder.dataflow():
            flat = builder.emit(relax.op.reshape(builder.emit(relax.op.nn.softmax(x)), (-1,)))
            output = builder.emit_output((flat, builder.emit(relax.op.nn.softmax(y))))
        builder.emit_func_output(output)
    return builder.get()


def test_a_kernel_is_measured_at_the_sizes_of_each_of_its_calls():
    given = [Sample({"n": 2, "m": 5}, weight=3), {"n": 5, "m": 9}]
    (task,), skipped = extract(two_softmaxes(), given)
    assert task.samples == {(2,): 3 / 8, (5,): 4 / 8, (9,): 1 / 8}
    assert (task.calls, task.largest, skipped) == (2, (9,), {})


def test_functions_that_differ_in_names_and_attributes_share_a_task():
    mod = tvm.IRModule({"a": scale(), "b": scale("p", "q").with_attr("note", 1), "c": transpose()})
    found, _ = extract(mod, [{"n": 2, "m": 3, "p": 4, "q": 5}])
    assert [(task.name, list(task.samples)) for task in found] == [
        ("a", [(2, 3), (4, 5)]),
        ("c", [(2, 3)]),
    ]


def test_a_scheduled_function_is_left_alone():
    mod = tvm.IRModule({"a": scale(2, 2), "b": transpose(2, 2).with_attr("tirx.is_scheduled", 1)})
    found, skipped = extract(mod)
    assert ([task.name for task in found], skipped) == (["a"], {"b": "already scheduled"})


@pytest.mark.parametrize(
    ("mod", "given", "message"),
    [
        (scale(), [{"n": 2}], "main: the sample shapes give no value for 'm'"),
        (two_softmaxes(), [{"n": 2}], "no value for 'm'"),
        (scale("rows"), [{"row": 2, "m": 2}], "unknown size 'row'; did you mean 'rows'"),
        (scale(2, 2), [{"n": 2}], "every shape is constant"),
        (scale(), [{"n": 0, "m": 2}], "'n' must be a positive integer"),
        (scale(), [{"n": 2.5, "m": 2}], "'n' must be a positive integer"),
        (scale(), [(2, 2)], "map names to integers"),
    ],
)
def test_bad_shapes(mod, given, message):
    with pytest.raises(ValueError, match=message):
        extract(mod, given)


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), "3", True])
def test_bad_weights(weight):
    with pytest.raises(ValueError, match="weight must be a positive number"):
        Sample({"n": 1}, weight)


def test_awkward_points_keep_the_order_of_the_sizes():
    assert shapes.awkward_points(scale(), (512, 64)) == [
        (1, 1),
        (5, 3),
        (48, 16),
        (19, 17),
        (131, 67),
    ]
