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
from jempower.runtime import devices

# Below this `moments.width`, the limit for narrow inputs takes the place of the closed form.
NARROW = 3e-3
# For the angles: in a tree of sequences, and in a prediction.
TREE_NODES, PREDICTION_NODES = 16, 128
# The rows that a CPU takes at once, and the numbers in those that an accelerator takes.
LANES, LOCKSTEP_ENTRIES = 64, 2**24


def _straddled(posterior: Posterior, mean: Array, variances: Array) -> Array:
    """[dim]: the deviation where a limit lies within its reach, and else 0. Huge at a jump."""
    std = jnp.sqrt(lax.stop_gradient(variances))
    near = abs(mean - posterior.limits) < propagation.REACH * std
    return jnp.where(near, jnp.where(posterior.reactions[1].any(-1), 1e20, std), 0).max(0)


@dataclasses.dataclass(frozen=True)
class Present:
    """The sensor of a state that goes on with its past."""

    dims: int

    def __call__(self, state: Array) -> Array:
        return state[: self.dims]


@dataclasses.dataclass(frozen=True)
class Dynamics:
    """The kernels for one kind of state. All take a packed posterior.

    With `lags`, a state is laid out as by `Transitions.with_past`, and only its present is learned.
    """

    periods: tuple[float | None, ...]
    lags: int = 0

    def __call__(self, state: Array, action: Array, packed: Posterior) -> Array:
        """The posterior mean's next state."""
        return self._on_rows("_step", packed, jnp.append(state, action)[None])[0]

    def perturbed(
        self, packed: Posterior, state: Array, action: Array, noise: Array, normal: Array
    ) -> Array:
        """The next state, so many deviations from its mean, with process noise of this size."""
        row = jnp.concatenate([noise, normal, state, jnp.ravel(action)])
        return self._on_rows("_perturbed", packed, row[None])[0]

    def latent_std(self, packed: Posterior, state: Array, action: Array) -> Array:
        return self._on_rows("_latent_std", packed, jnp.append(state, action)[None])[0]

    def exact(
        self, packed: Posterior, mean: Array, covariance: Array, noise: Array, action: Array
    ) -> Moments:
        row = jnp.concatenate([mean, noise, covariance.ravel(), action.ravel()])
        found = self._on_rows("_exact", packed, row[None])[0, 0]
        return Moments(found[0], *jnp.split(found[3:], 2))

    def branch(
        self, packed: Posterior, mean: Array, covariance: Array, noise: Array, actions: Array
    ) -> tuple[Array, Array, Array, Array]:
        """Under several actions: means, covariances, latent variances, and `_straddled`."""
        row = jnp.concatenate([mean, noise, covariance.ravel(), actions.ravel()])[None]
        found = (self._on_rows("_narrow", packed, row) + self._on_rows("_wide", packed, row))[0]
        return found[:, 0], found[:, 3:], found[:, 1], found[:, 2]

    def _on_rows(self, name: str, packed: Posterior, rows: Array) -> Array:
        """Moment matching holds a matrix over the centres for each row, and the rest a vector."""
        centres, matches = packed.weights.shape[-2], name in ("_wide", "_exact")
        lanes = 1 if matches else LANES
        if devices.in_lockstep():
            lanes = max(LOCKSTEP_ENTRIES // (centres * (centres if matches else 16)), 1)
        return self._kernel(name, lanes)(packed, rows)

    @functools.cache  # noqa: B019  There are few kinds of state.
    def _kernel(self, name: str, lanes: int) -> Callable:
        wanted = self._is_wide if name == "_wide" else None
        return float64.rowwise(getattr(self, name), lanes, wanted)

    def _at_point(self, posterior: Posterior, row: Array) -> tuple[Array, Array]:
        state, action = jnp.split(row, [len(self.periods)])
        kernel = gp.state_kernel(posterior, self.periods, state)
        return state, kernel * gp.action_kernels(posterior, self.periods, action[None])[0]

    def _whole(self, present: Array) -> Array:
        return jnp.pad(present, (0, len(self.periods) - len(present)))

    def _shifted(self, after: Array, state: Array, action: Array) -> Array:
        """The next state, from its present. It is linear in all three."""
        if not self.lags:
            return after
        dims = len(after)
        return jnp.concatenate([after, after - state[:dims], action, state[dims:]])[: len(state)]

    def _step(self, posterior: Posterior, row: Array, extra: Array | float = 0.0) -> Array:
        state, kernel = self._at_point(posterior, row)
        after = state[: len(kernel)] + gp.mean_change(posterior, kernel) + extra
        after = jnp.clip(gp.reacted(posterior, after)[0], *posterior.limits)
        return wrap(self._shifted(after, state, row[len(state) :]), turns(self.periods))

    def _perturbed(self, posterior: Posterior, row: Array) -> Array:
        noise, normal, row = jnp.split(row, [len(self.periods), 2 * len(self.periods)])
        std = jnp.hypot(noise, self._latent_std(posterior, row))
        return self._step(posterior, row, (std * normal)[: len(posterior.weights)])

    def _latent_std(self, posterior: Posterior, row: Array) -> Array:
        kernel = self._at_point(posterior, row)[1]
        variance = gp.latent_variance(posterior, gp.explained(posterior, kernel))
        return jnp.sqrt(self._whole(variance) + 1e-200)  # Above 0, where the root has a slope.

    def _split(self, posterior: Posterior, row: Array) -> tuple[Array, Array, Array, Array]:
        dims = len(self.periods)
        mean, noise, covariance, actions = jnp.split(row, [dims, 2 * dims, 2 * dims + dims**2])
        covariance = covariance.reshape(dims, dims)
        actions = actions.reshape(-1, posterior.hyper.lengths.shape[1] - dims)
        return mean, (covariance + covariance.T) / 2, actions, noise

    def _next(
        self, posterior: Posterior, row: Array, method: Callable
    ) -> Float[Array, "action part dim"]:
        """The mean, the latent variance, `_straddled`, the covariance, and the cross-covariance."""
        mean, covariance, actions, noise = self._split(posterior, row)
        kernels, dims = gp.action_kernels(posterior, self.periods, actions), len(posterior.weights)

        def finish(change: Moments, latent: Array, action: Array) -> Array:
            cross = change.cross_covariance[:dims]
            own = covariance[:dims, :dims] + change.covariance + cross + cross.T
            own += jnp.diag(noise[:dims] ** 2)
            free = mean[:dims] + change.mean
            centre, slopes = gp.reacted(posterior, free)
            cross = product(covariance[:, :dims] + change.cross_covariance, slopes.T)
            after = Moments(centre, product(product(slopes, own), slopes.T), cross)
            centre, spread, cross = propagation.clipped(after, *posterior.limits)
            if self.lags:
                joint = jnp.block([[spread, cross.T], [cross, covariance]])
                shift = jax.vmap(lambda x: self._shifted(x[:dims], x[dims:], 0 * action))
                centre, rows = self._shifted(centre, mean, action), shift(joint)
                spread, cross = shift(rows.T), rows[dims:]
            # Rebuilt from its factor, it cannot be negative even by rounding.
            factor, wide = cholesky(spread), _straddled(posterior, free, own.diagonal())
            vectors = wrap(centre, turns(self.periods)), self._whole(latent), self._whole(wide)
            return jnp.vstack([*vectors, product(factor, factor.T), cross])

        changes, latent = method(posterior, self.periods, mean, covariance, kernels)
        return jax.vmap(finish)(changes, latent, actions)

    def _is_wide(self, posterior: Posterior, row: Array) -> Array:
        return moments.width(posterior, self.periods, self._split(posterior, row)[1]) > NARROW

    def _narrow(self, posterior: Posterior, row: Array) -> Array:
        found = self._next(posterior, row, moments.narrow)[:, : -len(self.periods)]
        return jnp.where(self._is_wide(posterior, row), 0, found)

    def _wide(self, posterior: Posterior, row: Array) -> Array:
        matched = functools.partial(moments.matched, most_nodes=TREE_NODES)
        return self._next(posterior, row, matched)[:, : -len(self.periods)]

    def _exact(self, posterior: Posterior, row: Array) -> Array:
        matched = functools.partial(moments.matched, most_nodes=PREDICTION_NODES)
        return self._next(posterior, row, matched)
