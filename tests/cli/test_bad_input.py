import gzip
import sys

import pytest
import tvm

from tests.cli.conftest import TRANSPOSE
from tvm_passes.tools.loading import load

ZIPPED = gzip.compress(b'{"nodes": []}' * 100, mtime=0)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.json", "", "empty"),
        ("a.txt", "hello", "must end in .py"),
        ("a.json", '{"root_index": 3, "nodes": [{"ty', "cut short"),
        ("a.json", "[1, 2]", "not from this TVM"),
        ("a.json", b"\xff\x00\x80\x01\x02", "not valid JSON"),
        ("a.json", '{"root_index": 0, "nodes": [{"type": "tir.PrimFunc"}]}', "TVM cannot load"),
        ("a.json", tvm.ir.save_json(tvm.tirx.const(1)), "holds a IntImm"),
        ("a.json", tvm.ir.save_json(tvm.IRModule()), "no functions"),
        ("a.json.gz", ZIPPED[:30], "cut short"),
        ("a.json.gz", "{}", "not gzip"),
        ("a.onnx", "hello", "not an ONNX model"),
        ("a.pt2", "hello", "torch.export.save"),
        ("a.py", "x = 1\ndef f(:\n", "syntax error in line 2"),
        ("a.py", b"\x00\x01", "null bytes"),
        ("a.py", f"# número\n{TRANSPOSE}".encode("cp1252"), "save it as UTF-8"),
        ("a.py", f"{TRANSPOSE}# número".encode("cp1252"), "save it as UTF-8"),
        ("a.py", TRANSPOSE.encode("utf-16"), "save it as UTF-8"),
        ("a.py", TRANSPOSE.encode("utf-16-le"), "save it as UTF-8"),
        ("a.py", f"# coding: nonsense\n{TRANSPOSE}", "unknown encoding: nonsense"),
        ("a.py", "x = 1", "no IRModule"),
        ("a.py", "x = 1\ny = x / 0", "line 2: division by zero"),
        ("a.py", "raise SystemExit(0)", "exits"),
        ("a.py", "import tvm\na, b = tvm.IRModule(), tvm.IRModule()", "name one `mod`"),
        ("a.py", TRANSPOSE.replace("A[vj, vi]", "Z[vj, vi]"), "line 12: Undefined variable: Z"),
        ("a.py", "from tvm.script import tir as T", "renamed tvm.tir to tvm.tirx"),
        ("a.py", "from tvm import te, tir", "renamed tvm.tir to tvm.tirx"),
        ("a.py", TRANSPOSE.replace("sblock", "block"), "T.sblock for T.block"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_file_is_named_with_the_cause(cli, write, name, contents, cause):
    file = write(name, contents)
    cli("report", file).refused(file, cause)


@pytest.mark.parametrize("command", ["report", "opt", "check", "bench"])
def test_a_missing_file_or_a_directory(cli, tmp_path, command):
    cli(command, tmp_path / "gone.py").refused("gone.py", "No such file")
    cli(command, tmp_path).refused(tmp_path, "directory")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["report", "--arch", "sm_7"], "unknown arch 'sm_7'"),
        (["report", "--shape", "row=3"], "did you mean 'rows'?"),
        (["report", "--shape", "rows"], "NAME=VALUE"),
        (["report", "--shape", "rows=many"], "'many'"),
        (["report", "--shape", "rows=1.5"], "cannot be 1.5"),
        (["check", "--shape", "rows=-1"], "'rows' is a size, which cannot be -1"),
        (["report", "--shape", "rows=-1"], "'rows' is a size, which cannot be -1"),
        (["report", "--shape", "rows=1", "--shape", "rows=2"], "twice"),
        (["report", "--function", "transposed"], "did you mean 'transpose'?"),
        (["report", "--confg", "x"], "--config"),
        (["report", "--config", "gone.toml"], "gone.toml: No such file"),
        (["opt", "--pass", "FoldDivMud"], "did you mean 'FoldDivMod'?"),
        (["opt", "-o", "gone/out.py"], "the directory gone does not exist"),
        (["check", "--device", "tpu"], "'tpu'"),
        (["bench", "--device", "emulator"], "says nothing"),
        (["export", "-o", "library.dll"], ".so"),
    ],
    ids=str,
)
def test_a_bad_flag_is_named(cli, transpose, words, message):
    cli(*words, transpose).refused(message)


@pytest.mark.parametrize(
    ("contents", "message"),
    [("fold_divmod = false", "did you mean 'fold_div_mod'?"), ("[optons]", "section 'optons'")],
)
def test_a_bad_config_is_named(cli, transpose, write, contents, message):
    cli("report", transpose, "--config", write("my.toml", contents)).refused("my.toml", message)


def test_a_flag_that_has_no_effect_is_named(cli, elementwise):
    words = "opt", elementwise("A[i]"), "--pass", "FoldDivMod", "--pass", "ExpandPow"
    assert "warning" not in cli(*words, "--arch", "sm_80").err
    assert "only the last --arch" in cli(*words, "--arch", "sm_80", "--arch=sm_90").err
    assert "--arch sm_80 has no effect" in cli(*words, "--arch", "sm_80", "--device", "llvm").err


def test_a_module_for_another_device(cli, elementwise):
    cli("check", elementwise("A[i]", cuda=True), "--device", "llvm").refused("binds GPU threads")
    cli("report", elementwise("A[i]")).refused("main binds no GPU threads")


@pytest.mark.parametrize("command", ["report", "opt", "check", "bench"])
def test_the_tirx_dialect_is_refused_by_name(cli, write, command):
    file = write("dialect.py", "from tests.pipeline.kernels import in_tirx_dialect")
    cli(command, file).refused("dialect.py: in_tirx_dialect is in TVM's tirx dialect")


def test_a_missing_package_is_named_with_its_command(cli, write, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    cli("report", write("a.onnx", "x")).refused("a.onnx", "pip install onnx")


def test_files_as_people_save_them(transpose, write):
    mod = load(transpose)
    saved, bom = tvm.ir.save_json(mod), "\ufeff"
    for name, contents in {
        "Mon modèle.PY": bom + TRANSPOSE.replace("\n", "\r\n"),
        "declared.py": f"# coding: latin-1\n{TRANSPOSE.replace('cols', 'número')}".encode(
            "latin-1"
        ),
        "printed.py": bom + mod.script().replace("\n", "\r\n"),
        "v1.2 é.JSON": bom + saved.replace("\n", "\r\n"),
        "powershell.json": saved.encode("utf-16"),
        "a.Json.GZ": gzip.compress(saved.encode()),
    }.items():
        tvm.ir.assert_structural_equal(load(write(name, contents)), mod)


def test_a_script_may_print_and_import_its_neighbours(cli, write):
    write("kernels_of_mine.py", TRANSPOSE)
    file = write("main.py", "from kernels_of_mine import transpose\nprint('hello')")
    run = cli("opt", file, "--pass", "FoldDivMod")
    assert "def transpose" in run.out and "hello" not in run.out and "hello" in run.err


def test_a_size_that_was_not_given_is_called_a_default(cli, write):
    file = write("a.py", TRANSPOSE.replace("(cols, rows), ", "(cols, rows - 5), "))
    cli("report", file, "--shape", "rows=2").refused(
        "--shape rows=2 (by default, cols=64)", "(64, -3)"
    )


def test_no_output_overwrites_an_input(cli, transpose, write, tmp_path):
    config = write("options.toml", "expand_pow = false")
    (tmp_path / "link.so").symlink_to(transpose)
    (tmp_path / "link.svg").hardlink_to(transpose)
    for words in [
        ("opt", "--cuda", "-o", transpose),
        ("opt", "--config", config, "-o", config),
        ("export", "-o", tmp_path / "link.so"),
        ("report", "--plot", tmp_path / "link.svg"),
    ]:
        cli(*words, transpose).refused("would overwrite the input")
    assert (transpose.read_text(), config.read_text()) == (TRANSPOSE, "expand_pow = false")
