"""A map on disk that is filled tile by tile, so that a run which was killed can go on."""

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

from jempower import storage
from jempower.base import Result
from jempower.maps import files
from jempower.maps.job import Job
from jempower.maps.tiles import Tiles

# Cluster file systems dislike many small files. Boxes can make it up to four times as many.
MOST_TILES = 4096


def _create(path: Path, job: Job, quantity: str, identity: dict[str, Any], tiles: Tiles) -> None:
    """An empty store, which appears whole or not at all."""
    blanks = {name: np.broadcast_to(t.type(0), job.total) for name, t in job.fields.items()}
    data = files.to_dataset(job.result(Result(**blanks), quantity))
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
        scratch.replace(path)


def _require_same(path: Path, job: Job, identity: dict[str, Any]) -> None:
    attrs = (data := files.open_store(path)).attrs
    stored = json.loads(attrs.get("identity", "{}"))
    changed = [key for key in identity | stored if stored.get(key) != identity.get(key)]
    if not changed:
        return storage.require_variables(data, list(job.fields), path)
    key = min(changed, key=["dynamics", "states"].count)  # A setting's name tells more.
    cause = {
        "dynamics": "the model's code, constants or data differ",
        "states": "its grid or states differ",
    }.get(key, f"its {key} is {stored.get(key)!s:.200}, not {identity.get(key)!s:.200}")
    if key == "dynamics" and attrs.get("jax") != jax.__version__:
        cause += f", or only look different to this JAX than to version {attrs.get('jax')}"
    raise ValueError(f"{path} holds another map: {cause}. Delete it, or write elsewhere")


def prepare(path: str | os.PathLike, job: Job, quantity: str, identity: dict, chunk: int) -> None:
    """Make the store, or check that the one there is this job's, without changing it."""
    if not files.is_store(path):
        raise ValueError(f"out must end in .zarr, got {str(path)!r}; for NetCDF, use .save")
    target = Path(path).resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        _require_same(Path(path), job, identity)
    else:
        storage.require_folder(path)
        most = max(chunk, math.ceil(job.total / MOST_TILES))
        _create(target, job, quantity, identity, Tiles.of(job.shape, most))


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
        """The tiles that are missing or damaged in any array."""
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

        pending = np.array([tile for tile in range(self.tiles.total) if not is_done(tile)], int)
        if len(pending):
            self.mark(complete=False)
        return pending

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
