"""Files that carry a format version and are replaced only whole, and arrays that stay on disk."""

import contextlib
import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from xarray import Dataset, DataTree

SLAB = 2**18


def require_folder(path: str | os.PathLike) -> None:
    """Refuse a path whose folder cannot be written to."""
    folder = Path(path).resolve().parent
    if not folder.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {folder} is read-only")


def require_writable(path: str | os.PathLike) -> Path:
    require_folder(path)
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it exists and is not an ordinary file")
    return target


def flush(path: Path) -> None:
    """Wait until a file is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """A scratch file that takes the place of `path` if the block ends without an error."""
    target = require_writable(path)
    with tempfile.TemporaryDirectory(prefix=".jempower-", dir=target.parent) as folder:
        scratch = Path(folder, target.name)
        try:
            yield scratch
            flush(scratch)
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
        except OSError as error:
            if error.filename is not None and not str(error.filename).startswith(folder):
                raise
            if not error.errno:  # It has been given its message already.
                raise OSError(str(error).replace(str(scratch), str(path))) from error
            raise type(error)(f"cannot write {path}: {error.strerror}") from error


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
        except Exception as error:  # A damaged file can fail anywhere inside HDF5.
            cause = "it is damaged, or no NetCDF-4 file"
            raise ValueError(f"{path} is not a {kind}: {cause}") from error
    require_format(data.attrs, path, kind, version)
    return data


@contextlib.contextmanager
def reading(path: str | os.PathLike) -> Iterator[None]:
    """Around the decoding of a file that has the right format, but may be damaged."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from error


def format_of(path: str | os.PathLike) -> str | None:
    """The `format` attribute of a NetCDF file, if it has one."""
    import h5netcdf

    try:
        with h5netcdf.File(path, "r") as file:
            return str(file.attrs["format"])
    except Exception:
        return None


def require_format(attrs: dict, path: str | os.PathLike, kind: str, version: int) -> None:
    if (found := attrs.get("format")) != kind:
        cause = f"its format attribute is not {kind!r}" if found is None else f"it is a {found}"
        raise ValueError(f"{path} is not a {kind}: {cause}")
    if (stored := attrs.get("format_version")) not in range(1, version + 1):
        raise ValueError(
            f"{path} has format version {stored}, and this jempower reads up to version "
            f"{version}; upgrade jempower"
        )


def require_variables(data: "Dataset", names: Sequence[str], path: str | os.PathLike) -> None:
    if missing := [name for name in names if name not in data]:
        raise ValueError(
            f"{path} is not a whole {data.attrs['format']}: it lacks {', '.join(missing)}"
        )


def spill(parts: Iterable[np.ndarray], dtype: np.dtype, size: int) -> np.ndarray:
    """The parts as one array in an unnamed file, which takes memory only where it is read."""
    with tempfile.TemporaryFile() as file:
        for part in parts:
            file.write(part.astype(dtype, copy=False).tobytes())
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+", shape=size)) if size else np.empty(0, dtype)


def slabs(*arrays: Any) -> Iterator[list[np.ndarray]]:
    """Stretches of arrays of one shape, flattened. What was spilled leaves memory after each."""
    flat = [np.ravel(array) for array in arrays]
    for start in range(0, flat[0].size, SLAB):
        yield [array[start : start + SLAB] for array in flat]
        for owner in flat:
            while isinstance(owner, np.ndarray):
                shared, owner = getattr(owner, "mode", None) == "r+", owner.base  # type: ignore[assignment]
            if shared and hasattr(mmap, "MADV_DONTNEED"):
                owner.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]
