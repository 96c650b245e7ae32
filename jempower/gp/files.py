"""Learned models as NetCDF files of plain arrays. The layout is described in docs/files.md."""

import json
import os
from typing import Any

import numpy as np

from jempower import __version__, storage
from jempower.gp.dynamics import Dynamics
from jempower.gp.failure import Failure
from jempower.gp.learning import Fit, Recipe
from jempower.gp.model import LearnedModel
from jempower.gp.posterior import Hyperparameters, Posterior
from jempower.gp.report import Report
from jempower.gp.transitions import ODD, Transitions
from jempower.models.box import Box

FORMAT, FORMAT_VERSION = "jempower model", 2
DIMENSIONS = {
    "lengths": ("dim", "input"),
    "amplitudes": ("dim",),
    "noise": ("dim",),
    "offsets": ("dim",),
    "centres": ("dim", "feature", "centre"),
    "weights": ("dim", "centre"),
    "roots": ("dim", "root", "centre"),
    "limits": ("side", "dim"),
    "reactions": ("kind", "side", "limited", "dim"),
    "marks": ("row",),
    "states": ("row", "dim"),
    "actions": ("row", "control"),
    "next_states": ("row", "dim"),
    "rmse": ("dim",),
    "change_std": ("dim",),
    "coverage": ("dim",),
    "converged": ("dim",),
}
FAILURE = {
    "bounds": ("side", "dim"),
    "origin": ("state_feature",),
    "rates": ("state_feature",),
    "plane": ("coefficient",),
    "points": ("point", "state_feature"),
    "weights": ("point",),
}
LABELS = "periods", "hold", "names", "units", "region", "name"
NUMBERS = "actions", "sensor_std", "process_std"


def save(model: LearnedModel, path: str | os.PathLike) -> None:
    import xarray

    if model.terminal is not None or not model.sees_state:
        raise ValueError(
            "a file cannot hold the functions terminal and sensor. Save a copy without them, from "
            "model.replace(...), and put them back after loading"
        )
    assert model.report is not None and model.log is not None
    posterior = model.posterior
    arrays = posterior.hyper._asdict() | posterior._asdict() | model.transitions._asdict()
    arrays |= vars(model.report) | {"marks": model.log.marks[: len(arrays["states"])]}
    settings = {key: getattr(model, key) for key in LABELS}
    settings |= {key: np.asarray(getattr(model, key)).tolist() for key in NUMBERS}
    attrs = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "jempower": __version__,
        "settings": json.dumps(settings),
        "lags": model.lags,
        "box": int(model.boxed),
        "recipe": json.dumps(model.recipe._asdict()),
    }
    variables = {name: (dims, np.asarray(arrays[name], float)) for name, dims in DIMENSIONS.items()}
    for name, array in (model.failure._asdict() if model.failure else {}).items():
        variables[f"failure_{name}"] = FAILURE[name], np.asarray(array, float)
    storage.save(xarray.Dataset(variables, attrs=attrs), path)


def load(path: str | os.PathLike) -> LearnedModel:
    """Read a model that `LearnedModel.save` or `jempower fit` wrote. This runs no code."""
    data = storage.load(path, FORMAT, FORMAT_VERSION)
    if data.attrs["format_version"] == 1:
        with storage.reading(path):
            data = _from_version_1(data)
    storage.require_variables(data, list(DIMENSIONS), path)
    with storage.reading(path):
        return _from_dataset(data)


def _from_version_1(data: Any) -> Any:
    """It had no past, no marks and no reactions to its limits."""
    dims, rows = data.sizes["dim"], data.sizes["row"]
    added = {"reactions": np.zeros((2, 2, dims, dims)), "marks": np.zeros(rows)}
    return data.assign({k: (DIMENSIONS[k], x) for k, x in added.items()}).assign_attrs(
        lags=0, box=0
    )


def _from_dataset(data: Any) -> LearnedModel:
    x = {name: data[name].transpose(*dims).values for name, dims in DIMENSIONS.items()}
    settings, marks = json.loads(data.attrs["settings"]), x["marks"].astype(np.uint8)
    x["hyper"] = hyper = Hyperparameters(*(x[name] for name in Hyperparameters._fields))
    x["gram"], dims = x["roots"].mT @ x["roots"], len(hyper.noise)
    names = tuple(settings["names"] or (f"x{k}" for k in range(dims)))[:dims]
    odd = np.int32(np.count_nonzero(marks & ODD))
    fit = Fit(
        Dynamics(tuple(settings["periods"]), int(data.attrs["lags"])),
        Recipe.of(**json.loads(data.attrs["recipe"])),
        Transitions(*(x[name] for name in Transitions._fields)),
        marks,
        Posterior(*(x[name] for name in Posterior._fields)),
        Report(
            x["rmse"], x["change_std"], x["coverage"], hyper.noise, x["converged"] > 0, odd, names
        ),
    )
    if data.attrs["box"]:
        settings["actions"] = Box(*settings["actions"])
    failure = None
    if "failure_bounds" in data:
        failure = Failure(*(data[f"failure_{k}"].transpose(*d).values for k, d in FAILURE.items()))
    return LearnedModel(**settings | fit.parts(failure))
