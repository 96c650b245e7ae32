"""The moments of a posterior's predictions when the state is Gaussian.

`matched` is the exact moment matching of Girard et al. (2003) and Deisenroth's PILCO, in a form
that subtracts no large numbers. Given the angles, the integrals over the other dimensions are in
closed form. The angles are integrated by Gauss-Hermite quadrature, so that their sines and cosines
never have to pass for Gaussians.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jempower.gp import posterior as gp
from jempower.gp.posterior import Periods, Posterior
from jempower.models import propagation
from jempower.models.propagation import Moments
from jempower.numerics.angles import turns
from jempower.numerics.linalg import cholesky, invert_triangular, product
from jempower.numerics.vmaps import anywhere
from jempower.numerics.xla import dot

# Past this, an exponent belongs to a centre so distant that its term is 0 anyway.
LARGEST_EXPONENT = 300.0
# Nodes share one matrix over the pairs of centres while that amplifies rounding by no more than
# the exponential of this.
LARGEST_SHARED = 1.0

Actions = Float[Array, "action output centre"]  # from `action_kernels`
Change = tuple[Moments, Float[Array, "action output"]]  # and the expected latent variance


def _add_latent(moments: Moments, latent: Array) -> Change:
    covariance = moments.covariance + jax.vmap(jnp.diag)(latent)
    return moments._replace(covariance=covariance), latent


def width(posterior: Posterior, periods: Periods, covariance: Array) -> Float[Array, ""]:
    """The input's variance in squared length scales, for the output that minds it most."""
    phases = np.array([2 * np.pi / period if period else 1 for period in periods])
    rates = phases / posterior.hyper.lengths[:, : len(periods)]
    # Even with a long length scale, a function of an angle bends once in a turn.
    bends = phases * (turns(periods) > 0)
    return (covariance.diagonal() * (rates**2 + bends**2)).sum(1).max()


def narrow(
    posterior: Posterior, periods: Periods, mean: Array, covariance: Array, actions: Actions
) -> Change:
    """What `matched` tends to as the `width` goes to 0, at a cost linear in the pairs of outputs.

    The posterior mean goes through a cubature, and the latent variance is that at the mean.
    """

    def change(state: Array, action: Array) -> Array:
        return gp.mean_change(posterior, gp.state_kernel(posterior, periods, state) * action)

    def one(action: Array) -> tuple[Moments, Array]:
        kernel = gp.state_kernel(posterior, periods, mean) * action
        moments = propagation.through(lambda x: change(x, action), mean, covariance, most_points=0)[
            0
        ]
        return moments, gp.latent_variance(posterior, gp.explained(posterior, kernel))

    return _add_latent(*jax.vmap(one)(actions))


class _Output(NamedTuple):
    """One output's kernel, where the plain dimensions are a node's mean plus B e, for normal e."""

    curvature: Float[Array, "plain plain"]  # B'B in length scales
    pulls: Float[Array, "node plain centre"]  # the gradient in e of the kernel's exponent
    gains: Float[Array, "node centre"]  # what the spread adds to that exponent
    kernels: Float[Array, "node action centre"]  # E[k]
    terms: Float[Array, "node action centre"]  # E[k] w

    def at(self, node: Array) -> "_Output":
        return _Output(self.curvature, *(x[node][None] for x in self[1:]))


def _whiten(curvature: Array) -> tuple[Array, Array]:
    factor = cholesky(jnp.eye(len(curvature)) + curvature)
    return invert_triangular(factor), jnp.log(factor.diagonal()).sum()


def _output(
    offsets: Array, lengths: Array, logs: Array, actions: Array, weights: Array, spread: Array
) -> tuple[_Output, Float[Array, "node action plain"]]:
    """An output, and the covariance of its mean with e. `offsets` run from nodes to centres."""
    scaled = spread / lengths[:, None]
    curvature = product(scaled.T, scaled)
    whiten, log_volume = _whiten(curvature)
    pulls = product(scaled.T, offsets / lengths[:, None])
    whitened = product(whiten, pulls)
    gains = 0.5 * (whitened**2).sum(1) - log_volume
    kernels = jnp.exp(logs + gains)[:, None] * actions
    output = _Output(curvature, pulls, gains, kernels, kernels * weights)
    return output, dot(output.terms, product(whiten.T, whitened).mT)


def _dependence(a: _Output, b: _Output) -> tuple[Array, Array, Array]:
    """log(E[k_i k_j] / (E[k_i] E[k_j])) at each node, as pair[i, j] + left[i] + right[j].

    A node moves all pulls alike, so the pair's term is that of the last node. Each term is as small
    as the covariance, so the covariance is found without cancellation.
    """
    whiten, log_volume = _whiten(a.curvature + b.curvature)
    u, v = product(whiten, a.pulls), product(whiten, b.pulls)
    own_u, own_v = 0.5 * (u**2).sum(1) - a.gains, 0.5 * (v**2).sum(1) - b.gains
    pair = product(u[-1].T, v[-1]) + own_u[-1][:, None] + own_v[-1] - log_volume
    move_u, move_v = u[..., :1] - u[-1, :, :1], v[..., :1] - v[-1, :, :1]
    left = own_u - own_u[-1] + (move_v * u).sum(1)
    right = own_v - own_v[-1] + (move_u * v[-1]).sum(1)
    return pair, left[:, None], right[:, None]


def _given_nodes(a: _Output, b: _Output, own: tuple[Array, Array] | None) -> Array:
    """[node, action, 1 or 2]: two outputs' covariance and, with one's `own` R and R'R, E|Rk|^2."""

    def together(a: _Output, b: _Output) -> Array:
        pair, left, right = (jnp.expm1(jnp.minimum(x, LARGEST_EXPONENT)) for x in _dependence(a, b))
        more_a, more_b = (a.terms * left).sum(-1), (b.terms * right).sum(-1)
        joint = (dot(a.terms * (1 + left), pair) * b.terms * (1 + right)).sum(-1)
        joint += more_a * b.terms.sum(-1) + more_b * a.terms.sum(-1) + more_a * more_b
        if own is None:
            return joint[..., None]
        (roots, gram), k, h = own, a.kernels * (1 + left), a.kernels * (1 + right)
        explained = dot(k, gram * pair) * h + dot(k, roots.T) * dot(h, roots.T)
        return jnp.stack([joint, explained.sum(-1)], -1)

    def one_by_one(a: _Output, b: _Output) -> Array:
        return jax.lax.map(lambda n: together(a.at(n), b.at(n))[0], jnp.arange(len(a.gains)))

    if len(a.gains) == 1:
        return together(a, b)
    shared = jnp.abs(jnp.stack(_dependence(a, b)[1:])).max() <= LARGEST_SHARED
    return jax.lax.cond(anywhere(~shared), one_by_one, together, a, b)


def matched(
    posterior: Posterior,
    periods: Periods,
    mean: Float[Array, " dim"],
    covariance: Float[Array, "dim dim"],
    actions: Actions,
    most_nodes: int,
) -> Change:
    """The moments of the change of state under each action. The actions share the work."""
    angles = np.flatnonzero(turns(periods))
    plain = np.flatnonzero(turns(periods) == 0)
    order = np.concatenate([angles, plain])
    factor = cholesky(covariance[order][:, order])[np.argsort(order)]
    points, weights = propagation.cubature(len(angles), most_nodes, mean.dtype)
    if len(angles):  # The mean comes last, as the node that the others are compared with.
        points, weights = np.vstack([points, np.zeros(len(angles))]), np.append(weights, 0)
    offsets = product(jnp.asarray(points), factor[:, : len(angles)].T)
    nodes, spread = mean + offsets, factor[:, len(angles) :]

    logs = jax.vmap(lambda x: gp.log_kernel(posterior, periods, x, 0), out_axes=1)(
        gp.features(nodes, periods)
    )
    outputs, slopes = jax.vmap(_output, (0, 0, 0, 1, 0, None))(
        posterior.centres[:, None, : len(plain)] - nodes[:, plain, None],
        posterior.hyper.lengths[:, plain],
        logs,
        actions,
        posterior.weights,
        spread[plain],
    )

    def averaged(a: Array, b: Array, own: bool) -> Array:
        one, other = (jax.tree.map(lambda x, k=k: x[k], outputs) for k in (a, b))
        arrays = (posterior.roots[a], posterior.gram[a]) if own else None
        return dot(_given_nodes(one, other, arrays).T, weights)

    dims = np.arange(len(posterior.weights))
    variances, explained = jax.lax.map(lambda a: averaged(a, a, True), dims).swapaxes(0, 1)
    within = jax.vmap(jnp.diag, 1)(variances)
    if len(dims) > 1:
        a, b = np.array(list(itertools.combinations(dims, 2))).T
        mixed = jax.lax.map(lambda pair: averaged(pair[0], pair[1], False)[0], (a, b)).T
        within = within.at[:, a, b].set(mixed).at[:, b, a].set(mixed)

    means = outputs.terms.sum(-1).T
    between = jax.vmap(lambda values: propagation.scatter(weights, offsets, values))(means)
    slopes = dot(slopes.transpose(2, 3, 0, 1), weights)
    moments = Moments(
        posterior.hyper.offsets + between.mean,
        between.covariance + within,
        between.cross_covariance + product(spread, slopes),
    )
    return _add_latent(moments, gp.latent_variance(posterior, explained.T))
