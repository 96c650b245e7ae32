"""`jempower fit`."""

import math
import re
import time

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
    periods: list[float | None] = [None] * len(state)
    for text in options.names(",".join(texts)):
        name, given, period = text.partition("=")
        k = _dimension(name, state, "--angle")
        periods[k] = options.number(period, f"--angle {name}") if given else 2 * math.pi
        wide = len(log.states) and np.ptp(log.states[:, k]) > MOST_TURNS * 2 * math.pi
        if not given and (wide or log.units[k].lower().startswith(("deg", "\N{DEGREE SIGN}"))):
            raise ValueError(
                f"{name} may be in degrees; give its period, as --angle {name}=360 or {name}=2pi"
            )
    return periods


def _limits(texts: list[str], state: list[str]) -> list | None:
    limits: list = [None] * len(state)
    if [text.lower() for text in texts] == ["none"]:
        return limits
    for name, span in options.assignments(texts, "--limit").items():
        if span.count(":") != 1:
            raise ValueError(f"--limit expected {name}=LOW:HIGH, got {span!r}")
        pair = [options.number(end, f"--limit {name}") for end in span.split(":")]
        limits[_dimension(name, state, "--limit")] = pair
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


def run(request: Request) -> None:
    state, noise = options.names(request.state), options.noise(request.noise)
    out = output.data_path(request.out, f"{request.log.stem}-model")
    output.require_replaceable(FORMAT, request.force, out)
    log = gp.read_log(
        request.log,
        state=state,
        action=options.names(request.action),
        next_state=None if request.next_state is None else options.names(request.next_state),
        episode=False if (request.episode or "").lower() == "none" else request.episode,
        time=request.time,
    )
    began = time.perf_counter()
    with output.remarks(), storage.replacing(out) as file:
        model = gp.fit(
            log.states,
            log.actions,
            log.next_states,
            sensor_std=noise,
            periods=_periods(request.angle or [], state, log),
            action_set=_action_set(request.action_set),
            noise="process" if request.process_noise else "measurement",
            limits=_limits(request.limit or [], state),
            max_centres=request.max_centres,
            check_excitation=request.check_excitation,
            names=_axis_names([split_unit(name)[0] for name in state]),
            units=log.units,
            name=request.log.stem,
        )
        model.save(file)
    print(f"{log.description}\nfitted in {time.perf_counter() - began:.1f} s\n{model.report}")
    print(f"actions: {', '.join(':'.join(f'{x:g}' for x in np.ravel(a)) for a in model.actions)}")
    for name, (low, high) in zip(model.names or (), model.limits, strict=True):
        if np.isfinite([low, high]).any():
            print(f"{name} is clipped to {low:g}:{high:g}")
    print(f"wrote {out}")
