"""Maps as xarray datasets and files."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jempower import storage
from jempower.maps.grid import Grid
from jempower.maps.result import EmpowermentMap
from jempower.models.layout import Layout
from jempower.results import Status, unit_of

FORMAT, FORMAT_VERSION = "jempower map", 1
# The status, in a store, of a state that is still to be computed.
PENDING = -1


def to_dataset(result: EmpowermentMap) -> xr.Dataset:
    """The layout is described in docs/files.md."""
    settings = result.settings
    attrs = {"format": FORMAT, "format_version": FORMAT_VERSION, "settings": result.settings_json}
    coords: dict[str, tuple] = {}
    if result.grid is None:
        sweep = settings.get("sweep", {})
        batch = tuple(f"batch_{k}" for k in range(result.value.ndim - len(sweep)))
        dims = (*sweep, *batch)
        coords = {name: ((name,), values) for name, values in sweep.items()}
        coords["states"] = ((*batch, "dim")[: result.states.ndim], result.states)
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
    units = unit_of(settings)[0]
    variables: dict[str, tuple] = {
        "value": (dims, result.value, {"long_name": settings["quantity"], "units": units}),
        "error": (dims, result.error, {"long_name": "numerical error", "units": units}),
        "status": (dims, result.status, flags),
    }
    if result.uncertainty is not None:
        about = {"long_name": "what the learned model's ignorance may hide", "units": "nats"}
        variables["uncertainty"] = (dims, result.uncertainty, about)
    if result.layout is not None:
        coords["cells"] = ((*dims, "panel_row_column"), result.layout.cells)
        attrs["layout"] = json.dumps({k: v for k, v in vars(result.layout).items() if k != "cells"})
    if result.distribution is not None:
        variables["distribution"] = ((*dims, "sequence"), result.distribution)
        controls = ["control"] * (result.sequences.ndim > len(dims) + 2)
        sequence_dims = (*dims, "sequence", "step", *controls)[-result.sequences.ndim :]
        variables["sequences"] = (sequence_dims, result.sequences)
    return xr.Dataset(variables, coords, attrs)


def is_store(path: str | os.PathLike) -> bool:
    return Path(path).suffix.lower() == ".zarr"


def open_store(path: str | os.PathLike) -> xr.Dataset:
    """A map's Zarr store, finished or not. Its arrays are read when they are used."""
    from zarr.storage import LocalStore  # Late, since only stores need Zarr.

    if not os.path.exists(path):
        raise FileNotFoundError(f"there is no store {path}")
    try:
        # Zarr's format 2 has a codec that unpickles.
        options: dict[str, Any] = {"zarr_format": 3, "consolidated": False, "decode_cf": False}
        store: Any = LocalStore(Path(path), read_only=True)
        data = xr.open_dataset(store, engine="zarr", **options)
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"{path} is not a {FORMAT}: it is no readable Zarr store") from error
    storage.require_format(data.attrs, path, FORMAT, FORMAT_VERSION)
    return data


def _load_store(path: str | os.PathLike) -> xr.Dataset:
    data, remedy = open_store(path), "repeat the run that made it, and it will do what is missing"
    try:
        data.load()
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged; {remedy}") from error
    storage.require_variables(data, ("value", "error", "status"), path)
    lost = (data.value.isnull() | data.error.isnull()) & (data.status == Status.CONVERGED)
    if (missing := int(((data.status == PENDING) | lost).sum())) or not data.attrs.get("complete"):
        raise ValueError(
            f"{path} is unfinished, with {missing:,} of {data.status.size:,} states to go; {remedy}"
        )
    return data


def save_map(result: EmpowermentMap, path: str | os.PathLike) -> None:
    if is_store(path):
        raise ValueError(f"save writes NetCDF; for {path}, give empowerment_map the option out=")
    storage.save(to_dataset(result), path)


def load_map(path: str | os.PathLike) -> EmpowermentMap:
    """Read a map that `EmpowermentMap.save`, `out=` or the command wrote, if it is finished."""
    data = _load_store(path) if os.path.isdir(path) else storage.load(path, FORMAT, FORMAT_VERSION)
    with storage.reading(path):
        return _from_dataset(data, path)


def _from_dataset(data: xr.Dataset, path: str | os.PathLike) -> EmpowermentMap:
    grid = None
    json.loads(data.attrs["settings"])
    if "grid" in data.attrs:
        grid = Grid(**{name: data[name].values for name in json.loads(data.attrs["grid"])})
        data = data.transpose(*grid.axes, ...)
    storage.require_variables(data, ("value", "error", "status"), path)
    names = "value", "error", "status", "uncertainty", "states", "distribution", "sequences"
    arrays = {name: data[name].values if name in data else None for name in names}
    layout = None
    if "layout" in data.attrs:
        parts = json.loads(data.attrs["layout"])
        parts["fences"] = map(tuple, parts["fences"])
        layout = Layout(data["cells"].values, **{key: tuple(part) for key, part in parts.items()})
    return EmpowermentMap(**arrays, grid=grid, layout=layout, settings_json=data.attrs["settings"])
