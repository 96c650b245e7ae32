"""Maps as xarray datasets and NetCDF files."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr

from jempower.maps.grid import Grid
from jempower.maps.result import EmpowermentMap
from jempower.models.layout import Layout
from jempower.results import Status

FORMAT, FORMAT_VERSION = "jempower map", 1


@contextlib.contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """A scratch file that takes the place of `path` if the block ends without an error."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it exists and is not an ordinary file")
    with tempfile.TemporaryDirectory(prefix=".jempower-", dir=target.parent) as folder:
        scratch = Path(folder, target.name)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)


def to_dataset(result: EmpowermentMap) -> xr.Dataset:
    """The layout is described in docs/files.md."""
    settings = result.settings
    attrs = {"format": FORMAT, "format_version": FORMAT_VERSION, "settings": result.settings_json}
    coords: dict[str, tuple] = {}
    if result.grid is None:
        dims = tuple(f"batch_{k}" for k in range(result.value.ndim))
        coords["states"] = ((*dims, "dim")[: result.states.ndim], result.states)
    else:
        dims = tuple(result.grid.axes)
        attrs["grid"] = json.dumps(list(result.grid.dimensions))
        for name, values in result.grid.dimensions.items():
            unit = settings["units"].get(name)
            coords[name] = ((name,) if values.ndim else (), values, {"units": unit} if unit else {})
    flags = {
        "flag_values": np.array(list(Status), np.int8),
        "flag_meanings": " ".join(status.name for status in Status),
    }
    variables: dict[str, tuple] = {
        "value": (dims, result.value, {"long_name": settings["quantity"], "units": "nats"}),
        "error": (dims, result.error, {"long_name": "numerical error", "units": "nats"}),
        "status": (dims, result.status, flags),
    }
    if result.layout is not None:
        coords["cells"] = ((*dims, "panel_row_column"), result.layout.cells)
        attrs["layout"] = json.dumps({k: v for k, v in vars(result.layout).items() if k != "cells"})
    if result.distribution is not None:
        variables["distribution"] = ((*dims, "sequence"), result.distribution)
        sequence_dims = (*dims, "sequence", "step")[-result.sequences.ndim :]
        variables["sequences"] = (sequence_dims, result.sequences)
    return xr.Dataset(variables, coords, attrs)


def save_map(result: EmpowermentMap, path: str | os.PathLike) -> None:
    with replacing(path) as scratch:
        # Made in memory, since HDF5 can crash the process when a write to disk fails.
        scratch.write_bytes(to_dataset(result).to_netcdf(engine="h5netcdf"))


def load_map(path: str | os.PathLike) -> EmpowermentMap:
    """Read a map that `EmpowermentMap.save` or the command wrote."""
    with open(path, "rb") as file:
        try:
            # Without decoding, an axis in seconds stays a number.
            data = xr.load_dataset(file, engine="h5netcdf", decode_cf=False)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{path} is not a jempower map: it is no readable NetCDF-4 file"
            ) from error
    if data.attrs.get("format") != FORMAT:
        raise ValueError(f"{path} is not a jempower map: its format attribute is not {FORMAT!r}")
    if (version := data.attrs.get("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this jempower reads version "
            f"{FORMAT_VERSION}; upgrade jempower"
        )
    grid = None
    if "grid" in data.attrs:
        grid = Grid(**{name: data[name].values for name in json.loads(data.attrs["grid"])})
        data = data.transpose(*grid.axes, ...)
    if missing := [name for name in ("value", "error", "status") if name not in data]:
        raise ValueError(f"{path} is not a whole jempower map: it lacks {', '.join(missing)}")
    names = "value", "error", "status", "states", "distribution", "sequences"
    arrays = {name: data[name].values if name in data else None for name in names}
    layout = None
    if "layout" in data.attrs:
        parts = json.loads(data.attrs["layout"])
        parts["fences"] = map(tuple, parts["fences"])
        layout = Layout(data["cells"].values, **{key: tuple(part) for key, part in parts.items()})
    return EmpowermentMap(**arrays, grid=grid, layout=layout, settings_json=data.attrs["settings"])
