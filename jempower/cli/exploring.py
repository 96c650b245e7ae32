"""`jempower explore`."""

import functools
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jempower import exploration, gp, plot, storage
from jempower.base import Model
from jempower.cli import models, options, output
from jempower.cli.options import Request
from jempower.exploration import Exploration, Explorer
from jempower.exploration.results import FORMAT
from jempower.systems.pendulum import swing_up_cost

TABULAR: dict[str, Callable[[int, int], Explorer]] = {
    "random": exploration.random,
    "rdia": exploration.rdia,
    "rdia-probability": functools.partial(exploration.rdia, gain="probability"),
    "rdia-kl": functools.partial(exploration.rdia, gain="kl"),
    "planner": exploration.planner,
    "empowered": exploration.empowered,
}
TABLE_DEFAULTS = {"explorer": "random,rdia,planner", "steps": "262144", "seeds": 8}
SIMULATOR_DEFAULTS = {"explorer": "optimistic", "steps": "600", "seeds": 2, "episode_steps": 200}
PENDULUM_DEFAULTS = {"explorer": "optimistic,rmax", "start": "pi,0"}
SAVE_EVERY = 5.0  # seconds


def _explorer(name: str, model: Model, cost: Any, horizon: int | None) -> Explorer:
    ahead = {} if horizon is None else {"horizon": horizon}
    makers: dict[str, Callable[[], Explorer]]
    if model.tabular:
        shape = model.num_states, model.num_actions
        makers = {key: functools.partial(make, *shape) for key, make in TABULAR.items()}
        makers["empowered"] = functools.partial(makers["empowered"], **ahead)
    else:
        makers = {"optimistic": functools.partial(exploration.optimistic, model, **ahead)}  # type: ignore[arg-type]
        if cost:
            makers["rmax"] = functools.partial(exploration.rmax, model, cost)  # type: ignore[arg-type]
    if name not in makers:
        raise ValueError(f"--explorer {name} does not apply here; give {', '.join(makers)}")
    return makers[name]()


def _steps(text: str) -> int:
    steps = options.number(text, "--steps")
    if steps % 1:
        raise ValueError(f"--steps must be a whole number, got {text}")
    return int(steps)


def _write(results: dict[str, Exploration], out: Path, picture: Path | None = None) -> None:
    """One group for each explorer."""
    import xarray

    groups = {name: result.to_xarray() for name, result in results.items()}
    shared = {
        key: x
        for key, x in next(iter(groups.values())).attrs.items()
        if key not in ("explorer", "complete")
    }
    storage.save(xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=shared), **groups}), out)
    if picture:
        with storage.replacing(picture) as file:
            output.save_picture(plot.exploration(list(results.values())), file, FORMAT)


def run(request: Request) -> None:
    model, name = models.load(request.model, options.parameters(request.param or []))
    model, pendulum = models.configure(model, request), request.model.lower() == "pendulum"
    defaults = TABLE_DEFAULTS if model.tabular else SIMULATOR_DEFAULTS
    defaults = defaults | (PENDULUM_DEFAULTS if pendulum else {})
    request = options.with_defaults(request, defaults)
    cost = swing_up_cost if pendulum else None
    names = options.names(str(request.explorer).lower()) or [""]
    explorers = {key: _explorer(key, model, cost, request.horizon) for key in names}
    out = output.data_path(request.out, f"{name}-exploration")
    picture = request.plot or out.with_suffix(".png")
    if picture.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"--plot must end in .png, .pdf or .svg, got {str(picture)!r}")
    models.require_other_file(request.model, out)
    output.require_replaceable(FORMAT, request.force, out, picture)
    model_file = out.with_name(f"{out.stem}-model.nc")
    if "optimistic" in explorers:
        output.require_replaceable(gp.files.FORMAT, request.force, model_file)
    settings = {
        "seeds": request.seeds,
        "start": None
        if request.start is None and model.tabular
        else options.state(model, request.start),
        "episode_steps": request.episode_steps,
        "cost": cost,
        "key": request.seed,
    }

    results: dict[str, Exploration] = {}
    saved, interrupted = time.monotonic(), False
    # A scheduler asks a job to end by SIGTERM.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for key, explorer in explorers.items():
            began = time.monotonic()
            for results[key] in exploration.stream(
                model, explorer, _steps(str(request.steps)), **settings
            ):  # type: ignore[arg-type]
                if time.monotonic() - saved > SAVE_EVERY:
                    _write(results, out)
                    saved = time.monotonic()
            medians = (
                f"{curve} {np.median(x[:, -1]):.4g}" for curve, x in results[key].curves.items()
            )
            print(
                f"{key}: {', '.join([f'{time.monotonic() - began:.1f} s', *medians])}", flush=True
            )
    except KeyboardInterrupt:
        interrupted = True
    finally:
        signal.signal(signal.SIGTERM, before)
    if results:
        _write(results, out, picture)
        print(f"wrote {out} and {picture}")
    learned = results["optimistic"].learned[0] if "optimistic" in results else None
    if learned is not None and learned.terminal is None and learned.sees_state:
        learned.save(model_file)
        print(f"wrote {model_file}, the first seed's learned model")
    if interrupted:
        kept = "; ".join(f"{key} to step {result.steps[-1]:,}" for key, result in results.items())
        print(
            f"interrupted; kept {kept or 'nothing, since no checkpoint was reached'}",
            file=sys.stderr,
        )
        raise SystemExit(130)
