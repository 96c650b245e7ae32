"""`jempower map`."""

import contextlib
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from jempower.cli import models, options
from jempower.maps import files
from jempower.maps.result import EmpowermentMap
from jempower.maps.run import empowerment_map
from jempower.results import AccuracyWarning, shortfalls


def _summary(result: EmpowermentMap, seconds: float, bits: bool) -> str:
    unit, scale = ("bits", 1 / np.log(2)) if bits else ("nats", 1.0)
    values, settings = result.value * scale, result.settings
    assert result.grid is not None
    peak = np.unravel_index(np.nanargmax(values), values.shape)
    place = ", ".join(
        f"{name} {x[i]:.3g}" for (name, x), i in zip(result.grid.axes.items(), peak, strict=True)
    )
    return (
        f"{settings['model']}: {' x '.join(map(str, values.shape))} states, "
        f"horizon {settings['horizon']}, {seconds:.1f} s\n"
        f"empowerment: {np.nanmin(values):.4f} to {np.nanmax(values):.4f} {unit}, "
        f"mean {np.nanmean(values):.4f}, highest at {place}\n"
        f"error: at most {np.nanmax(result.error) * scale:.2g} {unit}; "
        f"{result.converged.sum():,} of {values.size:,} states converged"
    )


def run(
    spec: str,
    counts: str | None,
    axes: list[str],
    horizon: int | None,
    hold: int | None,
    noise: str | None,
    tol: float | None,
    params: list[str],
    out: Path | None,
    bits: bool,
) -> None:
    settings = options.assignments(params, "--param")
    model, name = models.load(
        spec, {k: options.number(v, f"--param {k}") for k, v in settings.items()}
    )
    model = model.replace(
        name=model.name or name,
        hold=model.hold if hold is None else hold,
        sensor_std=model.sensor_std if noise is None else options.noise(noise),
    )
    grid = options.grid(model, counts, axes)
    horizon = models.HORIZONS.get(spec.lower(), 3) if horizon is None else horizon
    out = out or Path(f"{name}.nc")
    if out.suffix.lower() != ".nc":
        raise ValueError(f"--out must end in .nc, got {str(out)!r}")
    paths = [out, out.with_suffix(".png")] if len(grid.axes) <= 2 else [out]

    with contextlib.ExitStack() as stack:
        # Opened first, so that a bad path costs no work. Files are replaced once all are whole.
        data_file, *picture_file = [stack.enter_context(files.replacing(path)) for path in paths]
        began = time.perf_counter()
        with warnings.catch_warnings(record=True) as remarks:
            warnings.simplefilter("always", AccuracyWarning)
            result = empowerment_map(model, grid, horizon, tol=tol)
        seconds = time.perf_counter() - began
        if np.isnan(result.value).all():
            raise ValueError("; ".join(shortfalls(result)))
        result.save(data_file)
        if picture_file:
            figure = Figure(layout="constrained")
            result.plot(figure.subplots(), bits=bits)
            figure.savefig(picture_file[0], dpi=130)

    print(_summary(result, seconds, bits))
    print(
        f"wrote {' and '.join(map(str, paths))}{'' if picture_file else ' (a picture needs one or two axes)'}"
    )
    for remark in remarks:
        print(f"warning: {remark.message}", file=sys.stderr)
