"""`jempower map`."""

import contextlib
import time

from jempower import storage
from jempower.base import Model
from jempower.cli import models, options, output, quantities
from jempower.cli.options import Request
from jempower.maps.files import FORMAT
from jempower.maps.grid import Grid
from jempower.maps.result import EmpowermentMap, Summary
from jempower.maps.run import empowerment_map
from jempower.plot.maps import can_draw
from jempower.results import unit_of
from jempower.runtime import hosts
from jempower.shortfalls import shortfalls


def _configure(model: Model, request: Request) -> tuple[Model, Grid | None]:
    """The model with the options applied, and the grid if it takes one."""
    layout = model.layout if model.tabular else None
    for panel in request.panel or ():
        if layout is None or len(layout.panels) == 1:
            raise ValueError("--panel does not apply: this model has no panels to choose from")
        layout.panel_index(panel)
    model = models.configure(model, request)
    if model.tabular or (model.default_states is not None and not (request.grid or request.axis)):
        return model, None
    if model.state_ndim is None and not (model.dims or request.axis):
        raise ValueError(
            "give the model the states to map, as states=, or give --axis for a vector"
        )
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


def _report(result: EmpowermentMap, found: Summary, seconds: float, bits: bool) -> str:
    unit, scale = unit_of(result.settings, bits)
    span = "horizon" if "horizon" in result.settings else "discount"
    return (
        f"{result.settings['model']}: {' x '.join(map(str, result.value.shape))} states, "
        f"{span} {result.settings[span]}, {seconds:.1f} s\n"
        f"{result.settings['quantity']}: "
        f"{found.least * scale:.4f} to {found.most * scale:.4f} {unit}, "
        f"mean {found.mean * scale:.4f}, highest at {_place(result, found.peak)}\n"
        f"error: at most {found.error * scale:.2g} {unit}; {result.tally()}"
    )


def run(request: Request) -> None:
    model, name = models.load(request.model, options.parameters(request.param or []))
    model, grid = _configure(model, request)
    quantity = quantities.of(request, models.HORIZONS.get(request.model.lower(), 3))
    # A model's own file must not be taken for the map's.
    name = f"{name}-map" if models.is_file(request.model) else name
    out = output.data_path(request.out, name, (".nc", ".zarr"))
    models.require_other_file(request.model, out)
    stored, first = out.suffix.lower() == ".zarr", hosts.place()[0] == 0
    settings = {"quantity": quantity, "tol": request.tol}
    settings |= {"sweep": options.sweep(request.sweep or []), "out": out if stored else None}
    paths = [out] * (not stored) + [out.with_suffix(".png")]
    hosts.from_first(lambda: output.require_replaceable(FORMAT, request.force, *paths))

    with output.remarks(shown=first), contextlib.ExitStack() as stack:
        began = time.perf_counter()
        result = empowerment_map(model, grid, **settings)
        seconds = time.perf_counter() - began
        if (found := result.summary()) is None:
            raise ValueError("; ".join(shortfalls(result)))
        if not first:
            return
        # Files are replaced once all are whole.
        if not stored:
            result.save(stack.enter_context(storage.replacing(out)))
        picture = out.with_suffix(".png") if can_draw(result) else None
        if picture:
            axes = result.plot(bits=request.bits, panels=request.panel)
            output.save_picture(axes, stack.enter_context(storage.replacing(picture)), FORMAT)

    print(_report(result, found, seconds, request.bits))
    also = f"and {picture}" if picture else "(a picture needs one or two axes)"
    print(f"wrote {out} {also}")
