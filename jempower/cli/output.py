"""What the subcommands write."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jempower.base import AccuracyWarning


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
    for message in dict.fromkeys(str(remark.message) for remark in caught if shown):
        print(f"warning: {message}", file=sys.stderr)


def save_picture(axes: Any, path: Path) -> None:
    from matplotlib import pyplot

    figure = np.ravel(axes)[0].figure.figure
    figure.savefig(path, dpi=130)
    pyplot.close(figure)
