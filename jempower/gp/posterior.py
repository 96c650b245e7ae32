"""Fitted Gaussian processes as plain arrays, and what they predict at a known input.

There is one process for each dimension's change. Exact and sparse posteriors have one form: with k
the kernel between the input and the centres, mean = offset + k.w and variance = s^2 - |R k|^2.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import dot

Periods = Sequence[float | None]
MAX_CENTRES = 4096


class Hyperparameters(NamedTuple):
    """In the data's units. An angle's length scale is a distance across the unit circle."""

    lengths: AnyArray  # [output, input]: the state's dimensions, then the action's
    amplitudes: AnyArray  # [output]: the prior deviation s
    noise: AnyArray  # [output]: the deviation of what the process does not explain
    offsets: AnyArray  # [output]: the prior mean


class Posterior(NamedTuple):
    """Centres with weights and roots of zero are padding."""

    hyper: Hyperparameters
    centres: AnyArray  # [output, feature, centre]
    weights: AnyArray  # [output, centre]
    roots: AnyArray  # [output, centre, centre]: R
    gram: AnyArray  # [output, centre, centre]: R'R
    limits: AnyArray  # [2, output]: at which the next state is clipped
    # [2, side, limited, other]: at a limit, the other dimension loses so much for each unit that is
    # clipped off; and it gains such a share of its own value, where -1 is a stop.
    reactions: AnyArray


def columns(periods: Periods, inputs: int) -> np.ndarray:
    """The input behind each feature: the plain dimensions, each angle twice, then the action."""
    plain = [k for k, period in enumerate(periods) if not period]
    angles = [k for k, period in enumerate(periods) if period]
    return np.array([*plain, *angles, *angles, *range(len(periods), inputs)], int)


def features(states: Any, periods: Periods, xp: Any = jnp) -> Any:
    """States with each angle as a point on the unit circle."""
    plain = [states[..., k] for k, period in enumerate(periods) if not period]
    phases = [states[..., k] * (2 * np.pi / period) for k, period in enumerate(periods) if period]
    return xp.stack([*plain, *map(xp.cos, phases), *map(xp.sin, phases)], -1)


def feature_lengths(posterior: Posterior, periods: Periods) -> Float[Array, "output feature"]:
    lengths = posterior.hyper.lengths
    return lengths[:, columns(periods, lengths.shape[1])]


def log_kernel(
    posterior: Posterior, periods: Periods, values: Array, first: int
) -> Float[Array, "output centre"]:
    """The kernel's exponent over consecutive features, from number `first`, at these values."""
    rates = 1 / feature_lengths(posterior, periods)
    total = jnp.zeros_like(posterior.weights)
    for k, value in enumerate(values, first):
        total -= 0.5 * ((posterior.centres[:, k] - value) * rates[:, k, None]) ** 2
    return total


def state_kernel(posterior: Posterior, periods: Periods, state: Array) -> Array:
    """[output, centre]. Times `action_kernels`, it is the whole kernel."""
    return jnp.exp(log_kernel(posterior, periods, features(state, periods), 0))


def action_kernels(
    posterior: Posterior, periods: Periods, actions: Float[Array, "action control"]
) -> Float[Array, "action output centre"]:
    first = posterior.centres.shape[1] - actions.shape[1]
    logs = jax.vmap(lambda action: log_kernel(posterior, periods, action, first))(actions)
    return posterior.hyper.amplitudes[:, None] ** 2 * jnp.exp(logs)


def mean_change(posterior: Posterior, kernel: Float[Array, "output centre"]) -> Array:
    return posterior.hyper.offsets + (kernel * posterior.weights).sum(-1)


def explained(posterior: Posterior, kernel: Float[Array, "output centre"]) -> Array:
    """The part of the prior variance that the data removed."""
    # Output by output: under vmap each is then a plain matrix product, which a CPU runs fastest.
    pairs = zip(kernel, posterior.roots, strict=True)
    return jnp.stack([(dot(k, root.T) ** 2).sum() for k, root in pairs])


def latent_variance(posterior: Posterior, explained: Array) -> Float[Array, " output"]:
    return jnp.maximum(posterior.hyper.amplitudes**2 - explained, 0)


def reacted(posterior: Posterior, after: Array) -> tuple[Array, Float[Array, "dim dim"]]:
    """The next state, having reacted to the limits that it passes, and its slope in `after`."""
    (slopes, shares), (low, high) = posterior.reactions, posterior.limits
    passes = jnp.stack([after < low, after > high])[..., None]
    kept, lost = (1 + passes * shares).prod((0, 1)), (passes * slopes).sum(0).T
    return after * kept - (lost * (after - jnp.clip(after, low, high))).sum(1), jnp.diag(
        kept
    ) - lost
