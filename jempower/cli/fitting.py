"""`jempower fit`."""

import math
import re
import time
from collections.abc import Iterator

import numpy as np

from jempower import gp, storage
from jempower.cli import options, output
from jempower.cli.options import Request
from jempower.gp.columns import split_unit
from jempower.gp.files import FORMAT
from jempower.gp.logs import Log
from jempower.maps.grid import RESERVED

# An angle that spans more turns than this is as likely to be in degrees as to be unwrapped.
MOST_TURNS = 4


def _dimension(name: str, state: list[str], option: str) -> int:
    names = [column.casefold() for column in state]
    if name.strip().casefold() not in names:
        raise ValueError(f"{option} {name} is not one of the state's columns, {', '.join(state)}")
    return names.index(name.strip().casefold())


def _periods(texts: list[str], state: list[str], log: Log) -> list[float | None]:
    periods: list[float | None] = list(log.periods)
    for text in texts:
        name, given, period = text.partition("=")
        k = _dimension(name, state, "--angle")
        periods[k] = options.number(period, f"--angle {name}") if given else 2 * math.pi
        wide = len(log.states) and np.ptp(log.states[:, k]) > MOST_TURNS * 2 * math.pi
        if not given and (wide or log.units[k].lower().startswith(("deg", "\N{DEGREE SIGN}"))):
            raise ValueError(
                f"{name} may be in degrees; give its period, as --angle {name}=360 or {name}=2pi"
            )
    return periods


def _bounds(texts: list[str], state: list[str], option: str) -> list | None:
    limits: list = [None] * len(state)
    if [text.lower() for text in texts] == ["none"]:
        return limits
    for name, span in options.assignments(texts, option).items():
        if span.count(":") != 1:
            raise ValueError(f"{option} expected {name}=LOW:HIGH, got {span!r}")
        pair = [options.number(end, f"{option} {name}") for end in span.split(":")]
        limits[_dimension(name, state, option)] = pair
    return limits if texts else None


def _action_set(text: str | None) -> list | None:
    if text is None:
        return None
    actions = [
        [options.number(x, "--action-set") for x in one.split(":")] for one in text.split(",")
    ]
    return [action[0] if len(action) == 1 else action for action in actions]


def _axis_names(state: list[str]) -> list[str]:
    """Names that a grid can take."""
    names: list[str] = []
    for column in state:
        name = re.sub(r"\W+", "_", column).strip("_")
        name = name if name.isidentifier() else f"x{name}"
        name = name if name.isidentifier() else f"x{len(names)}"
        while name in RESERVED or name in names:
            name += "_"
        names.append(name)
    return names


def _findings(model: gp.LearnedModel) -> Iterator[str]:
    names = model.names or ()
    fails = () if model.failure is None else model.failure.bounds.T
    for verb, table in ("is clipped to", model.limits), ("fails outside", fails):
        for name, (low, high) in zip(names, table, strict=False):
            if np.isfinite([low, high]).any():
                yield f"{name} {verb} {low:g}:{high:g}\n"
    if model.failure is not None and model.failure.plane[:-1].any():
        yield "states fail in a region that plain bounds do not describe\n"
    if model.process_std is not None:
        pairs = zip(names, model.process_std, strict=True)
        yield f"process noise: {', '.join(f'{name} {x:.3g}' for name, x in pairs if x)}\n"
    if model.lags:
        yield f"the state, with its past: {', '.join(names)}\n"


def run(request: Request) -> None:
    state, noise = options.names(request.state), options.noise(request.noise)
    out = output.data_path(request.out, f"{request.log.stem}-model")
    output.require_replaceable(FORMAT, request.force, out)
    angles = options.names(",".join(request.angle or []))
    joined = options.assignments([text for text in angles if ":" in text], "--angle")
    log = gp.read_log(
        request.log,
        state=state,
        action=options.names(request.action),
        next_state=None if request.next_state is None else options.names(request.next_state),
        episode=False if (request.episode or "").lower() == "none" else request.episode,
        time=request.time,
        terminated=False if (request.terminated or "").lower() == "none" else request.terminated,
        angles={name: pair.split(":") for name, pair in joined.items()},
    )
    state = list(log.names) if joined else state
    if isinstance(noise, list) and len(noise) != len(state):
        raise ValueError(f"--noise must have one value, or one for each of {', '.join(state)}")
    kinds: dict = {None: None, True: "process", False: "measurement"}
    began = time.perf_counter()
    with output.remarks(), storage.replacing(out) as file:
        model = gp.fit(
            log,
            sensor_std=noise,
            periods=_periods([text for text in angles if ":" not in text], state, log),
            fail=_bounds(request.fail or [], state, "--fail"),
            lags=request.lags,
            action_set=_action_set(request.action_set),
            noise=kinds[request.process_noise],
            limits=_bounds(request.limit or [], state, "--limit"),
            max_centres=request.max_centres,
            check_excitation=request.check_excitation,
            names=_axis_names([split_unit(name)[0] for name in state]),
            name=request.log.stem,
        )
        model.save(file)
    print(f"{log.description}\nfitted in {time.perf_counter() - began:.1f} s\n{model.report}")
    print(f"actions: {', '.join(':'.join(f'{x:g}' for x in np.ravel(a)) for a in model.actions)}")
    print(*_findings(model), sep="", end="")
    print(f"wrote {out}")
