"""Which of a sensor's outputs are angles, given which of the state's dimensions are."""

from collections.abc import Callable

import jax
import numpy as np

from jempower.runtime import kernels

STATES, POINTS = 4, 256
ASK = (
    "the state has angles, and jempower cannot tell which of the sensor's outputs wrap round with "
    "them; give sensor_periods, with None for an output that does not"
)


@kernels.kernel
def _readings(sensor: Callable, states: jax.Array) -> jax.Array:
    return jax.vmap(sensor.__call__)(states)  # type: ignore[operator]


def periods_of(sensor: Callable, periods: tuple[float | None, ...]) -> tuple[float | None, ...]:
    """Found by turning each angle once round, from a few states.

    An output that grows in proportion to an angle is an angle itself, whether or not the sensor
    wraps it. Any other must come back to where it began.
    """
    angles, rng = [k for k, period in enumerate(periods) if period], np.random.default_rng(0)
    turn = np.eye(len(periods))[angles] * np.array([periods[k] for k in angles])[:, None]
    paths = rng.uniform(0.2, 1, (STATES, 1, 1, len(periods)))
    paths = paths + turn[:, None] * np.linspace(-0.5, 0.5, POINTS + 1)[:, None]
    with jax.core.eval_context():
        seen = np.asarray(_readings(sensor, paths.reshape(-1, len(periods))), float)
    seen = seen.reshape(*paths.shape[:-1], -1)  # [state, angle, point, output]
    steps, size = np.diff(seen, axis=2), np.abs(seen).max((0, 1, 2)) + 1e-30
    slopes = np.median(steps, axis=(0, 2))
    even = np.abs(steps - slopes[:, None]) <= 1e-3 * np.abs(slopes[:, None]) + 3e-7 * size
    steady = (even.mean((0, 2)) > 0.95) & (np.abs(slopes) > 1e-5 * size)
    gains = steady * POINTS * np.where(even, steps, 0).sum((0, 2)) / np.maximum(even.sum((0, 2)), 1)
    closes = (np.abs(seen[:, :, -1] - seen[:, :, 0]) <= 1e-4 * size).all(0)
    if not (closes | (gains != 0)).all():
        raise ValueError(ASK)
    if not (wraps := gains.any(0)).any():
        return (None,) * len(size)
    found = np.where(gains != 0, np.abs(gains), np.inf).min(0)
    # The turns of the angles must make up a turn of each output on its own.
    counts = gains[:, wraps] / found[wraps]
    whole = np.abs(counts - counts.round()).max() < 1e-2
    if (
        not whole
        or np.abs(np.linalg.pinv(counts.round()) @ counts.round() - np.eye(wraps.sum())).max()
        > 1e-6
    ):
        raise ValueError(ASK)
    known = np.array([periods[k] for k in angles])
    return tuple(_simplest(x, known) if np.isfinite(x) else None for x in found)


def _simplest(measured: float, known: np.ndarray) -> float:
    """A period to all its digits, where it is a plain multiple of a usual one."""
    for unit in *known, 2 * np.pi, 360.0, 1.0:
        for multiple in round(measured / unit, 2), 1 / max(round(unit / measured), 1):
            if abs(multiple * unit - measured) < 1e-5 * measured:
                return float(multiple * unit)
    return float(measured)
