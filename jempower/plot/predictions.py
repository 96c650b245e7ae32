"""Pictures of predictions."""

from typing import Any

import numpy as np

from jempower.numerics.angles import turns, wrap
from jempower.plot.style import LITERAL, stacked_axes


def prediction(result: Any, ax: Any = None, *, observed: Any = None) -> Any:
    """Draw each dimension's mean and 95% band against the step, and return the list of axes.

    Args:
        ax: The axes to draw on, one for each dimension.
        observed: [step, dim]: true states from the start on, to draw as dots.
    """
    mean, std = np.asarray(result.mean), np.asarray(result.std)
    if mean.ndim != 2:
        raise ValueError(f"draw one prediction at a time; the mean has shape {mean.shape}")
    axes, steps = stacked_axes(ax, mean.shape[1]), np.arange(len(mean))
    if observed is not None:
        observed = np.array(observed, float)
        if observed.shape != mean.shape:
            raise ValueError(f"observed must have shape {mean.shape}, got shape {observed.shape}")
        observed = mean + wrap(observed - mean, turns(result.periods))
    for k, (each, label) in enumerate(zip(axes, result.labels, strict=True)):
        (line,) = each.plot(steps, mean[:, k], label="predicted")
        band = mean[:, k] + 1.96 * np.outer([-1, 1], std[:, k])
        each.fill_between(steps, *band, color=line.get_color(), alpha=0.25, label="95% band")
        if observed is not None:
            each.plot(steps, observed[:, k], "k.", label="observed")
        each.set_ylabel(label, **LITERAL)
    axes[0].legend()
    axes[-1].set_xlabel("step")
    return axes
