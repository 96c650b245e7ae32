"""A posterior as dynamics: the next state, from a known or a Gaussian one."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jempower.gp import moments
from jempower.gp import posterior as gp
from jempower.gp.posterior import Posterior
from jempower.models import propagation
from jempower.models.propagation import Moments
from jempower.numerics import float64
from jempower.numerics.angles import turns, wrap
from jempower.numerics.linalg import cholesky, product

# Below this `moments.width`, the limit for narrow inputs takes the place of the closed form.
NARROW = 3e-3
# For the angles: in a tree of sequences, and in a prediction.
TREE_NODES, PREDICTION_NODES = 16, 128
LANES = 64


@dataclasses.dataclass(frozen=True)
class Dynamics:
    """The kernels for one kind of state. All take a packed posterior."""

    periods: tuple[float | None, ...]

    def __call__(self, state: Array, action: Array, packed: Posterior) -> Array:
        """The posterior mean's next state."""
        return self._kernel("_step", LANES)(packed, jnp.append(state, action)[None])[0]

    def latent_std(self, packed: Posterior, state: Array, action: Array) -> Array:
        return self._kernel("_latent_std", LANES)(packed, jnp.append(state, action)[None])[0]

    def exact(self, packed: Posterior, mean: Array, covariance: Array, action: Array) -> Moments:
        row = jnp.concatenate([mean, covariance.ravel(), action.ravel()])
        found = self._kernel("_exact", 1)(packed, row[None])[0, 0]
        return Moments(found[0], *jnp.split(found[2:], 2))

    def branch(
        self, packed: Posterior, mean: Array, covariance: Array, actions: Array
    ) -> tuple[Array, Array, Array]:
        """Means, covariances and latent variances under several actions."""
        row = jnp.concatenate([mean, covariance.ravel(), actions.ravel()])[None]
        # Narrow inputs go many at a time, and wide ones take turns.
        narrow, wide = self._kernel("_narrow", LANES), self._kernel("_wide", 1)
        found = (narrow(packed, row) + wide(packed, row))[0]
        return found[:, 0], found[:, 2:], found[:, 1]

    @functools.cache  # noqa: B019  There are few kinds of state.
    def _kernel(self, name: str, lanes: int) -> Callable:
        return float64.rowwise(getattr(self, name), lanes)

    def _at_point(self, posterior: Posterior, row: Array) -> tuple[Array, Array]:
        state, action = jnp.split(row, [len(self.periods)])
        kernel = gp.state_kernel(posterior, self.periods, state)
        return state, kernel * gp.action_kernels(posterior, self.periods, action[None])[0]

    def _step(self, posterior: Posterior, row: Array) -> Array:
        state, kernel = self._at_point(posterior, row)
        after = jnp.clip(state + gp.mean_change(posterior, kernel), *posterior.limits)
        return wrap(after, turns(self.periods))

    def _latent_std(self, posterior: Posterior, row: Array) -> Array:
        kernel = self._at_point(posterior, row)[1]
        # Above 0, where the root has a slope.
        return jnp.sqrt(gp.latent_variance(posterior, gp.explained(posterior, kernel)) + 1e-200)

    def _split(self, posterior: Posterior, row: Array) -> tuple[Array, Array, Array]:
        dims = len(self.periods)
        mean, covariance, actions = jnp.split(row, [dims, dims + dims**2])
        covariance = covariance.reshape(dims, dims)
        actions = actions.reshape(-1, posterior.hyper.lengths.shape[1] - dims)
        return mean, (covariance + covariance.T) / 2, actions

    def _next(
        self, posterior: Posterior, row: Array, method: Callable
    ) -> Float[Array, "action part dim"]:
        """The mean, the latent variance, and the rows of the covariance and cross-covariance."""
        mean, covariance, actions = self._split(posterior, row)
        kernels = gp.action_kernels(posterior, self.periods, actions)

        def finish(change: Moments, latent: Array) -> Array:
            cross = change.cross_covariance
            after = Moments(
                mean + change.mean,
                covariance + change.covariance + cross + cross.T,
                covariance + cross,
            )
            after = propagation.clipped(after, *posterior.limits)
            centre = wrap(after.mean, turns(self.periods))
            # Rebuilt from its factor, it cannot be negative even by rounding.
            factor = cholesky(after.covariance)
            return jnp.vstack([centre, latent, product(factor, factor.T), after.cross_covariance])

        return jax.vmap(finish)(*method(posterior, self.periods, mean, covariance, kernels))

    def _is_narrow(self, posterior: Posterior, row: Array) -> Array:
        return ~(moments.width(posterior, self.periods, self._split(posterior, row)[1]) > NARROW)

    def _narrow(self, posterior: Posterior, row: Array) -> Array:
        found = self._next(posterior, row, moments.narrow)[:, : -len(self.periods)]
        return jnp.where(self._is_narrow(posterior, row), found, 0)

    def _wide(self, posterior: Posterior, row: Array) -> Array:
        dims, actions = len(self.periods), len(self._split(posterior, row)[2])
        matched = functools.partial(moments.matched, most_nodes=TREE_NODES)
        return lax.cond(
            self._is_narrow(posterior, row),
            lambda: jnp.zeros((actions, 2 + dims, dims)),
            lambda: self._next(posterior, row, matched)[:, :-dims],
        )

    def _exact(self, posterior: Posterior, row: Array) -> Array:
        matched = functools.partial(moments.matched, most_nodes=PREDICTION_NODES)
        return self._next(posterior, row, matched)
