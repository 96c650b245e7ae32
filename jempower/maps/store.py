"""A map on disk that is filled tile by tile, so that a run which was killed can go on."""

import functools
import json
import math
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec
from zarr.storage import LocalStore

from jempower import __version__, storage
from jempower.maps import files
from jempower.maps.job import Job
from jempower.maps.tiles import Tiles
from jempower.results import Result

# Cluster file systems dislike many small files. Boxes can make it up to four times as many.
MOST_TILES = 4096
# Before a store goes on, about this many of its finished states are computed again.
VERIFIED = 32


def _blank(job: Job) -> Any:
    blanks = {name: np.broadcast_to(t.type(0), job.total) for name, t in job.fields.items()}
    return files.to_dataset(job.result(Result(**blanks)))


def _another_map(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} holds another map: {cause}. Delete it, or write elsewhere")


def _create(path: Path, job: Job, identity: dict[str, Any], tiles: Tiles) -> None:
    """An empty store, which appears whole or not at all."""
    data = _blank(job)
    data.attrs |= {"complete": 0, "identity": json.dumps(identity), "jax": jax.__version__}
    with tempfile.TemporaryDirectory(prefix=".jempower-", dir=path.parent) as folder:
        scratch = Path(folder, path.name)
        store = LocalStore(scratch)  # As text, some names would be taken for addresses.
        data.drop_vars(job.fields).to_zarr(store, zarr_format=3, consolidated=False)
        for name, dtype in job.fields.items():
            zarr.create_array(
                store,
                name=name,
                shape=tiles.shape,
                chunks=tiles.box,
                dtype=dtype,
                fill_value=files.PENDING if name == "status" else np.nan,
                compressors=Crc32cCodec(),  # It shows a tile that a power cut left in part.
                chunk_key_encoding={"name": "default", "separator": "."},
                dimension_names=tuple(map(str, data[name].dims)),
                attributes={key: np.asarray(x).tolist() for key, x in data[name].attrs.items()},
            )
        # xarray warns if this is missing, and Zarr that it is an extension of its format.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            zarr.consolidate_metadata(store)
        for file in filter(Path.is_file, scratch.rglob("*")):
            storage.flush(file)
        try:
            scratch.replace(path)
        except OSError as error:
            if not (path.is_dir() and any(path.iterdir())):
                raise
            raise FileExistsError(
                f"another run has just created {path}; let it finish, or stop it and try again"
            ) from error


def _require_same(path: Path, job: Job, identity: dict[str, Any]) -> None:
    attrs = (data := files.open_store(path)).attrs
    stored = json.loads(attrs.get("identity", "{}"))
    changed = [key for key in identity | stored if stored.get(key) != identity.get(key)]
    made_by = attrs.get("jax"), json.loads(attrs.get("settings", "{}")).get("jempower")
    if stored and made_by != (jax.__version__, __version__):
        # Other versions digest the same model otherwise, so its values must show it to be the same.
        changed = [key for key in changed if key in stored and key not in ("dynamics", "states")]
    if not changed:
        axes = {name: x.values for name, x in _blank(job).coords.items()}
        if all(name in data and np.array_equal(data[name].values, x) for name, x in axes.items()):
            return storage.require_variables(data, list(job.fields), path)
        changed = ["states"]
    key = min(changed, key=["dynamics", "states"].count)  # A setting's name tells more.
    cause = {
        "dynamics": "the model's code, constants or data differ",
        "states": "its grid or states differ",
        "angles": "its periods differ",
    }.get(key, f"its {key} is {stored.get(key)!s:.200}, not {identity.get(key)!s:.200}")
    raise _another_map(path, cause)


def prepare(path: str | os.PathLike, job: Job, identity: dict, chunk: int) -> None:
    """Make the store, or check that the one there is this job's, without changing it."""
    if not files.is_store(path):
        raise ValueError(f"out must end in .zarr, got {str(path)!r}; for NetCDF, use .save")
    target = Path(path).resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        _require_same(Path(path), job, identity)
    else:
        storage.require_folder(path)
        most = max(chunk, math.ceil(job.total / MOST_TILES))
        _create(target, job, identity, Tiles.of(job.shape, most))


def require_visible(path: str | os.PathLike) -> None:
    if not os.path.isdir(path):
        raise FileNotFoundError(f"this host cannot see {path}; all hosts must share its folder")


class Store:
    """A prepared store. Each tile of each array is one file, which Zarr replaces whole."""

    def __init__(self, path: str | os.PathLike, job: Job) -> None:
        self.path = Path(path)
        self.arrays = {
            name: zarr.open_array(self.path / name, mode="r+", zarr_format=3).with_config(
                {"write_empty_chunks": True}
            )
            for name in sorted(job.fields, key="status".__eq__)  # The status is written last.
        }
        self.tiles = Tiles(job.shape, self.arrays["status"].chunks)

    def pending(self) -> np.ndarray:
        if len(self._missing):
            self.mark(complete=False)
        return self._missing

    @functools.cached_property
    def _missing(self) -> np.ndarray:
        """The tiles that are absent or damaged in any array."""
        present = set.intersection(*(set(os.listdir(self.path / name)) for name in self.arrays))

        def is_done(tile: int) -> bool:
            if ".".join(["c", *map(str, self.tiles.position(tile))]) not in present:
                return False
            try:
                for array in self.arrays.values():
                    array[self.tiles.slices(tile)]
            except ValueError:
                return False
            return True

        return np.array([tile for tile in range(self.tiles.total) if not is_done(tile)], int)

    def verify(self, job: Job) -> None:
        """Refuse it if states that it holds come out otherwise now, for whatever reason."""
        done = np.setdiff1d(np.arange(self.tiles.total), self._missing)
        count, rng = min(VERIFIED, job.executor.chunk), np.random.default_rng(0)
        if not len(done):
            return
        spans = map(self.tiles.span, rng.choice(done, count).tolist())
        numbers = np.unique([rng.integers(x.start, x.stop) for x in spans])
        index = np.unravel_index(numbers, self.tiles.shape) if self.tiles.shape else ()
        value, error = (
            self.arrays[x].vindex[index] if index else self.arrays[x][()]
            for x in ("value", "error")
        )
        now = job.solve(numbers)
        # One in a hundred may lie outside its error, but not far outside.
        differ = np.abs(now.value - value) > 2 * (now.error + error) + 1e-6
        if (differ | (np.isnan(now.value) != np.isnan(value))).any():
            k = np.argmax(np.nan_to_num(np.abs(now.value - value)))
            cause = (
                f"state {numbers[k]} has {np.ravel(value)[k]:.4f} there, but {now.value[k]:.4f} now"
            )
            raise _another_map(self.path, cause)

    def write(self, tile: int, found: Result) -> None:
        slices = self.tiles.slices(tile)
        shape = [part.stop - part.start for part in slices]
        try:
            for name, array in self.arrays.items():
                array[slices] = getattr(found, name).reshape(shape)
        except OSError as error:
            raise OSError(
                f"cannot write to {self.path}: {error.strerror or error}. What is finished is "
                "kept, and the same call will go on from there"
            ) from error

    def mark(self, *, complete: bool) -> None:
        """Say whether all is there. Zarr writes the attributes without waiting for the disk."""
        file = self.path / "zarr.json"
        metadata = json.loads(file.read_text())
        if metadata["attributes"]["complete"] != complete:
            metadata["attributes"]["complete"] = int(complete)
            with storage.replacing(file) as scratch:
                scratch.write_text(json.dumps(metadata, indent=2))
            for litter in self.path.glob("*/*.partial") if complete else ():
                litter.unlink(missing_ok=True)  # From a kill in the middle of a write.

    def gather(self) -> Result:
        """All that was written, in arrays that stay on disk until they are read."""
        tiles = Tiles.of(self.tiles.shape, max(storage.SLAB, math.prod(self.tiles.box)))

        def spilled(array: Any) -> np.ndarray:
            parts = (np.asarray(array[tiles.slices(tile)]) for tile in range(tiles.total))
            return storage.spill(parts, array.dtype, math.prod(tiles.shape))

        found = Result(**{name: spilled(array) for name, array in self.arrays.items()})
        if any(status.min() == files.PENDING for (status,) in storage.slabs(found.status)):
            raise OSError(f"{self.path} lacks tiles that were written; all hosts must share it")
        return found
