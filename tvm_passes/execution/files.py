"""Write files whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial-"  # starts the name of the folder that holds a file until it is whole


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now the error that writing `path` would raise after the work is done."""
    target = Path(path).resolve()
    if target.is_dir():
        raise ValueError(f"{path}: is a directory, not a file")
    if not target.parent.is_dir():
        raise ValueError(f"{path}: the directory {Path(path).parent} does not exist")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise ValueError(f"{path}: permission denied")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path to write, which becomes `path` if the block ends without an error."""
    check_writable(path)
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device is never replaced
        yield Path(path)
        return
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=target.parent) as folder:
        partial = Path(folder, target.name)
        yield partial
        with partial.open("rb") as written:  # or a power cut could leave `path` empty
            os.fsync(written.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)


def write_whole(path: str | os.PathLike[str], contents: str | bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(contents.encode() if isinstance(contents, str) else contents)
