"""Which way each Gaussian outcome should move, to raise the capacity of them all."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jempower.channels import mixture as mixtures
from jempower.channels import solver
from jempower.channels.lattice import Cover, half_lengths
from jempower.channels.plans import Plan
from jempower.channels.problem import integrator_of
from jempower.numerics.linalg import product
from jempower.numerics.pytrees import replaced
from jempower.numerics.xla import dot, stored

# The share of the weight that is spread evenly, so that a row which lost its own can win it back.
EVEN = 0.01


class Slopes(NamedTuple):
    information: Float[Array, ""]
    weights: Float[Array, " row"]
    excess: Float[Array, " row"]  # each divergence less the information, under the old weights
    gradients: Float[Array, "row dim"]  # of each row's divergence in its own outcome
    too_coarse: Bool[Array, ""]


def slopes(
    outcomes: Float[Array, "row dim"],
    active: Array,
    weights: Array,
    periods: tuple[float | None, ...],
    std: Array,
    images: int,
    plan: Plan,
) -> Slopes:
    """Improve the weights a little, and find the gradients. They are per deviation of the noise."""
    rows, dims = outcomes.shape
    first = jnp.argmax(active)
    # A small step along each axis shows how the mixture has turned them.
    probed = jnp.vstack([outcomes, outcomes[first] + jnp.diag(std) / 8])
    whole = mixtures.with_shared_noise(
        probed, std, jnp.append(active, np.ones(dims, bool)), periods, images
    )
    steps = whole.means[:, rows:] - whole.means[:, first, None]
    axes = 8 * jnp.stack([whole.along(k, x) for k, x in enumerate(steps)])
    mixture = stored(replaced(whole, means=whole.means[:, :rows], active=active))
    cover = Cover.of(half_lengths(mixture), mixture.turns, 1e-3)

    def channel_at(means: Array) -> solver.Channel:
        return integrator_of(replaced(mixture, means=means), cover, plan)[0].channel()

    integrator, even, overlap = integrator_of(mixture, cover, plan)
    channel, pull = jax.vjp(channel_at, mixture.means)
    old = jnp.where((weights * active).any(), weights * active, even)
    old = (1 - EVEN / 100) * old / old.sum() + EVEN / 100 * even
    before = jnp.where(active, channel.divergences(old), 0)
    excess = before - dot(old, before)
    found = solver.blahut_arimoto(
        channel,
        (1 - EVEN) * old + EVEN * even,
        gap=10.0,
        surrogate=overlap,
        forecast=jnp.minimum(excess, 1),
        rounds=1,
    )
    shares = (1 - EVEN / 10) * found.distribution + EVEN / 10 * even
    # The information's gradient in one outcome is that of its divergence, times its weight.
    (joint,) = pull(
        jax.grad(
            lambda x: dot(shares, jnp.where(active, x.divergences(shares), 0)), allow_int=True
        )(channel)
    )
    gradients = product((joint / jnp.maximum(shares, 1e-30)).T, axes)
    coarse = jnp.asarray(integrator.too_coarse)
    return Slopes(
        found.lower, found.distribution, excess * active, jnp.nan_to_num(gradients), coarse
    )
