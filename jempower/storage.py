"""NetCDF files that carry a format version, and are replaced only whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xarray import Dataset, DataTree


def require_writable(path: str | os.PathLike) -> Path:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it exists and is not an ordinary file")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {target.parent} is read-only")
    return target


@contextlib.contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """A scratch file that takes the place of `path` if the block ends without an error."""
    target = require_writable(path)
    with tempfile.TemporaryDirectory(prefix=".jempower-", dir=target.parent) as folder:
        scratch = Path(folder, target.name)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)


def save(data: "Dataset | DataTree", path: str | os.PathLike) -> None:
    with replacing(path) as scratch:
        # Made in memory, since HDF5 can crash the process when a write to disk fails.
        scratch.write_bytes(data.to_netcdf(engine="h5netcdf"))


def load(path: str | os.PathLike, kind: str, version: int) -> "Dataset":
    """A file whose `format` attribute is `kind`."""
    import xarray

    with open(path, "rb") as file:
        try:
            # Without decoding, an axis in seconds stays a number.
            data = xarray.load_dataset(file, engine="h5netcdf", decode_cf=False)
        except (OSError, ValueError) as error:
            raise ValueError(f"{path} is not a {kind}: it is no readable NetCDF-4 file") from error
    require_format(data.attrs, path, kind, version)
    return data


def require_format(attrs: dict, path: str | os.PathLike, kind: str, version: int) -> None:
    if (found := attrs.get("format")) != kind:
        cause = f"its format attribute is not {kind!r}" if found is None else f"it is a {found}"
        raise ValueError(f"{path} is not a {kind}: {cause}")
    if (stored := attrs.get("format_version")) != version:
        raise ValueError(
            f"{path} has format version {stored}, and this jempower reads version {version}; "
            "upgrade jempower"
        )


def require_variables(data: "Dataset", names: Sequence[str], path: str | os.PathLike) -> None:
    if missing := [name for name in names if name not in data]:
        raise ValueError(
            f"{path} is not a whole {data.attrs['format']}: it lacks {', '.join(missing)}"
        )
