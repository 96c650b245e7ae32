"""Learned models as NetCDF files of plain arrays. The layout is described in docs/files.md."""

import json
import os
from typing import Any

import numpy as np

from jempower import __version__, storage
from jempower.gp.dynamics import Dynamics
from jempower.gp.model import LearnedModel, Recipe, Stored
from jempower.gp.posterior import Hyperparameters, Posterior
from jempower.gp.report import Report
from jempower.gp.transitions import Transitions
from jempower.numerics import float64

FORMAT, FORMAT_VERSION = "jempower model", 1
DIMENSIONS = {
    "lengths": ("dim", "input"),
    "amplitudes": ("dim",),
    "noise": ("dim",),
    "offsets": ("dim",),
    "centres": ("dim", "feature", "centre"),
    "weights": ("dim", "centre"),
    "roots": ("dim", "root", "centre"),
    "limits": ("side", "dim"),
    "states": ("row", "dim"),
    "actions": ("row", "control"),
    "next_states": ("row", "dim"),
    "rmse": ("dim",),
    "change_std": ("dim",),
    "coverage": ("dim",),
    "converged": ("dim",),
}
LABELS = "periods", "hold", "names", "units", "region", "name"
NUMBERS = "actions", "sensor_std", "process_std"


def save(model: LearnedModel, path: str | os.PathLike) -> None:
    import xarray

    if model.terminal is not None or model.sensor is not None:
        raise ValueError(
            "a file cannot hold the functions terminal and sensor. Save a copy without them, from "
            "model.replace(...), and put them back after loading"
        )
    assert model.report is not None
    posterior = model.posterior
    arrays = posterior.hyper._asdict() | posterior._asdict() | model.transitions._asdict()
    arrays |= vars(model.report)
    settings = {key: getattr(model, key) for key in LABELS}
    settings |= {key: np.asarray(getattr(model, key)).tolist() for key in NUMBERS}
    attrs = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "jempower": __version__,
        "settings": json.dumps(settings),
        "recipe": json.dumps(model.recipe._asdict()),
    }
    variables = {name: (dims, np.asarray(arrays[name], float)) for name, dims in DIMENSIONS.items()}
    storage.save(xarray.Dataset(variables, attrs=attrs), path)


def load(path: str | os.PathLike) -> LearnedModel:
    """Read a model that `LearnedModel.save` or `jempower fit` wrote. This runs no code."""
    data = storage.load(path, FORMAT, FORMAT_VERSION)
    storage.require_variables(data, list(DIMENSIONS), path)
    with storage.reading(path):
        return _from_dataset(data)


def _from_dataset(data: Any) -> LearnedModel:
    x = {name: data[name].transpose(*dims).values for name, dims in DIMENSIONS.items()}
    settings = json.loads(data.attrs["settings"])
    hyper = Hyperparameters(*(x[name] for name in Hyperparameters._fields))
    gram = x["roots"].mT @ x["roots"]
    posterior = Posterior(hyper, x["centres"], x["weights"], x["roots"], gram, x["limits"])
    names = tuple(settings["names"] or (f"x{k}" for k in range(len(hyper.noise))))
    return LearnedModel(
        Dynamics(tuple(settings["periods"])),
        params=float64.pack(posterior),
        log=Stored.of(Transitions(*(x[name] for name in Transitions._fields))),
        report=Report(
            x["rmse"], x["change_std"], x["coverage"], hyper.noise, x["converged"] > 0, names
        ),
        recipe=Recipe(**json.loads(data.attrs["recipe"])),
        **settings,
    )
