import pytest

from tests.autotune.helpers import ROOT
from tvm_passes import Options
from tvm_passes.autotune import Config, Sample, Tracker, targets, tasks

BASE = 'file = "model.py"\ntarget = "llvm"\n'


def read(tmp_path, text):
    (tmp_path / "run.toml").write_text(text)
    return Config.from_toml(tmp_path / "run.toml")


def test_every_key(tmp_path):
    text = """
        file = "model.py"
        target = { kind = "llvm", mcpu = "skylake" }
        trials = 5
        functions = ["f"]
        timeout = 2.5
        shapes = [{ sizes = { n = 3 }, weight = 2 }]
        rpc = { key = "cpu", port = 9000 }
        options = { fold_div_mod = false }
    """
    assert read(tmp_path, text) == Config(
        file=tmp_path.resolve() / "model.py",
        target={"kind": "llvm", "mcpu": "skylake"},
        trials=5,
        functions=("f",),
        timeout=2.5,
        shapes=(Sample({"n": 3}, 2),),
        runner=Tracker("cpu", "127.0.0.1", 9000),
        options=Options(fold_div_mod=False),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('file = "model.py"', "needs 'target'"),
        (BASE + "trails = 3", "unknown key 'trails'; did you mean 'trials'"),
        (BASE + "trials = true", "'trials' must be an integer"),
        (BASE + "functions = [1]", "'functions' must be a list of names"),
        (BASE + "[shapes]\nn = 3", r"each under \[\[shapes\]\]"),
        (BASE + "[[shapes]]\nn = 3", "known: sizes, weight"),
        (BASE + 'runner = "gpu"', "unknown runner 'gpu'"),
        (BASE + 'runner = "rpc"', r"\[rpc\] needs 'key'"),
        (BASE + 'rpc = { key = "a", port = "x" }', "port must be"),
        (BASE + "[options]\nfold = true", "unknown option 'fold'"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"run.toml: .*{message}"):
        read(tmp_path, text)


@pytest.mark.parametrize("name", ["smoke", "tune_llvm", "tune_cuda", "tune_rpc"])
def test_the_shipped_configs_give_tasks_from_any_directory(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = Config.from_toml(ROOT / "configs" / f"{name}.toml")
    mod = tasks.as_module(config.load(), targets.resolve(config.target))
    found, skipped = tasks.extract(mod, config.shapes, config.functions)
    assert (len(found), skipped) == (len(config.functions or mod.functions), {})
