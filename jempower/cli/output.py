"""What the subcommands write."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jempower import storage
from jempower.cli import cache
from jempower.results import AccuracyWarning


def data_path(given: Path | None, name: str, suffixes: tuple[str, ...] = (".nc",)) -> Path:
    out = given or Path(f"{name}.nc")
    if out.suffix.lower() not in suffixes:
        raise ValueError(f"--out must end in {' or '.join(suffixes)}, got {str(out)!r}")
    return out


@contextlib.contextmanager
def remarks(shown: bool = True) -> Iterator[None]:
    """Print the block's warnings as one line each, if it succeeds."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AccuracyWarning)
        yield
    for message in dict.fromkeys(
        str(remark.message) for remark in caught if shown and not cache.repair(str(remark.message))
    ):
        print(f"warning: {message}", file=sys.stderr)


def _mark(kind: str) -> str:
    return f"A picture of a {kind}"


def require_replaceable(kind: str, force: bool, *paths: Path) -> None:
    """Refuse, before any work, to replace what jempower did not write as this kind of file."""
    for path in paths:
        storage.require_writable(path)
        if force or not path.exists():
            continue
        if path.suffix.lower() == ".nc":
            found = storage.format_of(path)
        else:
            found = kind if _mark(kind).encode() in path.read_bytes() else None
        if found != kind:
            what = (
                f"a {found}"
                if str(found).startswith("jempower ")
                else "not a file of this command's"
            )
            raise FileExistsError(f"{path} exists and is {what}; write elsewhere, or give --force")


def save_picture(axes: Any, path: Path, kind: str) -> None:
    from matplotlib import pyplot

    figure = np.ravel(axes)[0].figure.figure
    figure.savefig(path, dpi=130, metadata={"Title": _mark(kind)})
    pyplot.close(figure)


def save_animation(animation: Any, path: Path, kind: str) -> None:
    animation.save(path, writer="pillow", dpi=70)
    mark = _mark(kind).encode()  # In a GIF's comment block, which goes before its last byte.
    path.write_bytes(path.read_bytes()[:-1] + b"!\xfe" + bytes([len(mark)]) + mark + b"\0;")
