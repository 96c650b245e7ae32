"""Whether a log shows what different actions do in the same state."""

import numpy as np

from jempower.gp.posterior import Periods, columns
from jempower.gp.transitions import Transitions

NEIGHBOURS, MOST_TESTED, MOST_SEARCHED = 8, 2000, 50_000
FEWEST_ROWS = 40
# Rows this near in the log are not compared: an action that is merely held also repeats there.
NEARBY_SHARE = 0.05
# An action is predicted if its neighbours give it to within this many deviations.
CLOSE = 0.1
# Actions follow from the state if this share is predicted where the neighbours agree best, and
# the second share overall. The rest may lie where a controller switches.
SHARES = 0.985, 0.6


def _follows(points: np.ndarray, actions: np.ndarray) -> bool:
    """Whether local linear fits in `points` predict the actions."""
    from scipy.spatial import KDTree

    count, dims = points.shape
    neighbours, rng = NEIGHBOURS + dims, np.random.default_rng(0)
    misses, scatters = [], []
    for block in np.array_split(np.arange(count), round(1 / NEARBY_SHARE)):
        far = np.flatnonzero(abs(np.arange(count) - block.mean()) > len(block))
        far = rng.permutation(far)[:MOST_SEARCHED]
        tested = rng.permutation(block)[: round(MOST_TESTED * NEARBY_SHARE)]
        near = far[KDTree(points[far]).query(points[tested], min(neighbours, len(far)))[1]]
        offsets = points[near] - points[tested, None]
        design = np.concatenate([np.ones((*near.shape, 1)), offsets], 2)
        fits = np.linalg.pinv(design, rcond=1e-6) @ actions[near, None]
        misses.append(abs(fits[:, 0, 0] - actions[tested]))
        scatters.append((design @ fits - actions[near, None]).std((1, 2)))
    predicted = (np.concatenate(misses) < CLOSE)[np.argsort(np.concatenate(scatters).round(6))]
    surest = predicted[: len(predicted) // 2]
    return bool(surest.mean() >= SHARES[0] and predicted.mean() >= SHARES[1])


def require_excitation(data: Transitions, periods: Periods, names: tuple[str, ...]) -> None:
    """Refuse a log in which no action varies, or one is a function of the state."""
    varies = np.ptp(data.actions, axis=0) > 0
    if not varies.any():
        raise ValueError("the log has only one action, so it cannot show what other actions do")
    if len(data.actions) < FEWEST_ROWS:
        return
    inputs, scales = data.inputs(periods), data.scales(periods)
    inputs = (inputs - inputs.mean(0)) / scales[columns(periods, len(scales))]
    states, actions = np.hsplit(inputs, [-len(names)])
    for name, action in zip(np.array(names)[varies], actions.T[varies], strict=True):
        # The linear fit's own direction finds a clipped or switching controller in any dimension.
        line = states @ np.linalg.lstsq(states, action)[0][:, None]
        if _follows(states, action) or _follows(line, action):
            raise ValueError(
                f"the log's {name} is a function of the state, as from a feedback controller, so "
                "it cannot show what other actions do. Log some random actions too. If part of "
                "the log has them, pass check_excitation=False, or --no-check-excitation"
            )
