"""`jempower map`."""

import contextlib
import dataclasses
import time
from pathlib import Path

import numpy as np

from jempower import storage
from jempower.cli import models, options, output
from jempower.lookahead.empowerment import Model
from jempower.maps.grid import Grid
from jempower.maps.result import EmpowermentMap
from jempower.maps.run import empowerment_map
from jempower.models.tabular import TabularMDP
from jempower.results import shortfalls


@dataclasses.dataclass(frozen=True)
class Request:
    """The command's arguments, as typed."""

    model: str
    grid: str | None
    axis: list[str] | None
    horizon: int | None
    hold: int | None
    noise: str | None
    tol: float | None
    budget: int | None
    power: float | None
    param: list[str] | None
    panel: list[str] | None
    out: Path | None
    bits: bool
    float64: bool


def _configure(model: Model, request: Request) -> tuple[Model, Grid | None]:
    """The model with the options applied, and the grid if it takes one."""
    layout = model.layout if isinstance(model, TabularMDP) else None
    for panel in request.panel or ():
        if layout is None or len(layout.panels) == 1:
            raise ValueError("--panel does not apply: this model has no panels to choose from")
        layout.panel_index(panel)
    model = models.configure(model, request)
    if isinstance(model, TabularMDP):
        return model, None
    return model, options.grid(model, request.grid, request.axis or [])


def _place(result: EmpowermentMap, index: tuple) -> str:
    if result.grid is not None:
        return ", ".join(
            f"{name} {x[i]:.3g}"
            for (name, x), i in zip(result.grid.axes.items(), index, strict=True)
        )
    if result.layout is None:
        return f"state {result.states[index]}"
    panel, row, column = result.layout.cells[index]
    return f"row {row}, column {column}, {result.layout.panels[panel]}".removesuffix(", ")


def _summary(result: EmpowermentMap, seconds: float, bits: bool) -> str:
    unit, scale = ("bits", 1 / np.log(2)) if bits else ("nats", 1.0)
    values, settings = result.value * scale, result.settings
    peak = np.unravel_index(np.nanargmax(values), values.shape)
    return (
        f"{settings['model']}: {' x '.join(map(str, values.shape))} states, "
        f"horizon {settings['horizon']}, {seconds:.1f} s\n"
        f"empowerment: {np.nanmin(values):.4f} to {np.nanmax(values):.4f} {unit}, "
        f"mean {np.nanmean(values):.4f}, highest at {_place(result, peak)}\n"
        f"error: at most {np.nanmax(result.error) * scale:.2g} {unit}; "
        f"{result.tally()}"
    )


def run(request: Request) -> None:
    model, name = models.load(request.model, options.parameters(request.param or []))
    model, grid = _configure(model, request)
    horizon = (
        models.HORIZONS.get(request.model.lower(), 3)
        if request.horizon is None
        else request.horizon
    )
    # A model's own file must not be taken for the map's.
    out = output.netcdf_path(request.out, f"{name}-map" if models.is_file(request.model) else name)
    models.require_other_file(request.model, out)
    paths = [out] if grid and len(grid.axes) > 2 else [out, out.with_suffix(".png")]

    with output.remarks(), contextlib.ExitStack() as stack:
        # Opened first, so that a bad path costs no work. Files are replaced once all are whole.
        data_file, *picture_file = [stack.enter_context(storage.replacing(path)) for path in paths]
        began = time.perf_counter()
        result = empowerment_map(
            model, grid, horizon, tol=request.tol, budget=request.budget, power=request.power
        )
        seconds = time.perf_counter() - began
        if np.isnan(result.value).all():
            raise ValueError("; ".join(shortfalls(result)))
        result.save(data_file)
        if picture_file:
            output.save_picture(result.plot(bits=request.bits, panels=request.panel), *picture_file)

    print(_summary(result, seconds, request.bits))
    no_picture = "" if picture_file else " (a picture needs one or two axes)"
    print(f"wrote {' and '.join(map(str, paths))}{no_picture}")
