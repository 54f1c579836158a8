import dataclasses

import pytest

import tvm_passes
from tvm_passes import Options


@pytest.mark.parametrize(
    "content",
    [
        b"expand_pow = false\n",
        b"[options]\nexpand_pow = false",
        b"\xef\xbb\xbf[options]\r\nexpand_pow = false\r\n",
    ],
)
def test_reads_files_as_they_are_saved(tmp_path, content):
    (path := tmp_path / "réglages 1.TOML").write_bytes(content)
    assert Options.from_toml(path) == Options(expand_pow=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"expand_pwo = true", "unknown option 'expand_pwo'; did you mean 'expand_pow'"),
        (b"[option]\nexpand_pow = true", "unknown section 'option'; did you mean 'options'"),
        (b"expand_pow = 'no'", "must be true or false, not 'no'"),
        (b"expand_pow = true\n[options]\nexpand_pow = false", "set twice"),
        (b"expand_pow = ", "not valid TOML"),
        ("expand_pow = true".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    (path := tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.toml: .*{message}"):
        Options.from_toml(path)


def test_options_are_frozen_and_not_a_dict():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Options().expand_pow = False
    with pytest.raises(TypeError, match="not dict"), tvm_passes.pass_context(options={}):
        pass
