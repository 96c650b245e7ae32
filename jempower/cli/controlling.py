"""`jempower control`."""

import contextlib
import math
import textwrap
import time
from typing import Any

import jax

from jempower import checks, control, plot, storage
from jempower.base import Model, Quantity
from jempower.cli import models, options, output, quantities
from jempower.cli.options import Request
from jempower.control.episodes import FORMAT
from jempower.numerics.hashing import named_arrays
from jempower.plot.episodes import curves
from jempower.quantities import Cumulative, Linearised
from jempower.systems.acrobot import SWING_UP

# What each built-in system needs to reach its upright state.
PRESETS: dict[str, dict[str, Any]] = {
    "pendulum": {"start": "pi,0", "steps": 50},
    "acrobot": {"start": "0,0,0,0", "steps": 1500, "horizon": 4},
    "cartpole": {"start": "0,pi,0,0", "steps": 400, "horizon": 40, "power": 1.0},
    "bicycle": {"start": "0.05,0,0,0", "steps": 1000},
    "taxi": {"start": "252"},
}


def _agent(model: Model, quantity: Quantity, request: Request) -> control.Agent:
    if isinstance(quantity, Cumulative):
        return control.follow(model, quantity, tol=request.tol)
    if not isinstance(quantity, Linearised):
        return control.greedy(model, quantity=quantity, tol=request.tol)
    if request.tol is not None:
        raise ValueError("--tol does not apply with --power, which is the cart-pole's default")
    return control.gradient(model, quantity.horizon, power=request.power)  # type: ignore[arg-type]


def _picture(episode: control.Episode) -> Any:
    from matplotlib import pyplot

    if episode.world.state_ndim != 1 or episode.states.shape[1] < 2:
        return episode.plot()
    dims = episode.states.shape[1]
    rows = len(curves(episode)) + 2
    figure = pyplot.figure(figsize=(12, 1 + 1.3 * rows), layout="constrained")
    halves = figure.add_gridspec(1, 2, width_ratios=[4, 3])
    left, right = halves[0], halves[1]
    axes = episode.plot(left.subgridspec(rows, 1).subplots(sharex=True))
    # Mechanical states list their positions and then their speeds.
    pairs = [(k, k + dims // 2) for k in range(dims // 2)][:3]
    for ax, pair in zip(
        right.subgridspec(len(pairs), 1).subplots(squeeze=False)[:, 0], pairs, strict=True
    ):
        plot.phase(episode, ax, dims=pair)
    return axes


def _describe(model: Model, state: Any) -> str:
    if model.tabular:
        return f"state {state}"
    if model.state_ndim is None:
        parts = (
            f"{name} {checks.one_line(x):.40}".strip() for name, x in named_arrays(state).items()
        )
        return textwrap.shorten(", ".join(parts), 200)
    names = model.names or (f"x{k}" for k in range(len(state)))
    return ", ".join(f"{name} {x:.3g}" for name, x in zip(names, state, strict=True))


def run(request: Request) -> None:
    preset = PRESETS.get(request.model.lower(), {})
    request = options.with_defaults(
        request, {k: x for k, x in preset.items() if not (request.box and k == "power")}
    )
    params = options.parameters(request.param or [])
    model, name = models.load(
        request.model, SWING_UP | params if request.model.lower() == "acrobot" else params
    )
    model = models.configure(model, request)
    start, steps = (
        options.state(model, request.start),
        100 if request.steps is None else request.steps,
    )
    out = output.data_path(request.out, f"{name}-control")
    models.require_other_file(request.model, out)
    if request.animate and request.animate.suffix.lower() != ".gif":
        raise ValueError(f"--animate must end in .gif, got {str(request.animate)!r}")
    paths = [out, out.with_suffix(".png"), *filter(None, [request.animate])]
    output.require_replaceable(FORMAT, request.force, *paths)

    quantity = quantities.of(request, 3)

    with output.remarks(), contextlib.ExitStack() as stack:
        files = [stack.enter_context(storage.replacing(path)) for path in paths]
        began = time.perf_counter()
        agent = _agent(model, quantity, request)
        episode = control.run(model, agent, start, steps, key=request.seed)
        seconds = time.perf_counter() - began
        episode.save(files[0])
        output.save_picture(_picture(episode), files[1], FORMAT)
        if request.animate:
            output.save_animation(plot.animation(episode), files[2], FORMAT)
    first, last = (f"{x:.4f}" if math.isfinite(x) else "no value" for x in episode.scores[[0, -1]])
    print(f"{model.name}: {steps:,} steps, {seconds:.1f} s")
    ends = (_describe(model, jax.tree.map(lambda x, k=k: x[k], episode.states)) for k in (0, -1))
    print("from {} to {}".format(*ends))
    label, unit, ahead = episode.scoring
    when = "after" if ahead else "before"
    print(f"{label}: {first} {when} the first step, {last} {when} the last, in {unit}")
    print(f"wrote {' and '.join(map(str, paths))}")
