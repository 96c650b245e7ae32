"""Maps as xarray datasets and NetCDF files."""

import json
import os

import numpy as np
import xarray as xr

from jempower import storage
from jempower.maps.grid import Grid
from jempower.maps.result import EmpowermentMap
from jempower.models.layout import Layout
from jempower.results import Status

FORMAT, FORMAT_VERSION = "jempower map", 1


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
    if result.uncertainty is not None:
        about = {"long_name": "what the learned model's ignorance may hide", "units": "nats"}
        variables["uncertainty"] = (dims, result.uncertainty, about)
    if result.layout is not None:
        coords["cells"] = ((*dims, "panel_row_column"), result.layout.cells)
        attrs["layout"] = json.dumps({k: v for k, v in vars(result.layout).items() if k != "cells"})
    if result.distribution is not None:
        variables["distribution"] = ((*dims, "sequence"), result.distribution)
        sequence_dims = (*dims, "sequence", "step")[-result.sequences.ndim :]
        variables["sequences"] = (sequence_dims, result.sequences)
    return xr.Dataset(variables, coords, attrs)


def save_map(result: EmpowermentMap, path: str | os.PathLike) -> None:
    storage.save(to_dataset(result), path)


def load_map(path: str | os.PathLike) -> EmpowermentMap:
    """Read a map that `EmpowermentMap.save` or the command wrote."""
    data = storage.load(path, FORMAT, FORMAT_VERSION)
    grid = None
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
