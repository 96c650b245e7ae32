"""A state's channel itself: every action sequence, and what it leads to."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jempower import checks
from jempower.base import Model
from jempower.numerics import hashing
from jempower.numerics.pytrees import AnyArray, PyTree
from jempower.quantities import rounding, tree
from jempower.quantities.empowerment import one_state
from jempower.runtime import kernels


class Channel(eqx.Module):
    """What follows each action sequence. The fields that do not suit the model are None.

    Attributes:
        sequences: [sequence, step]: action indices, in dictionary order.
        probabilities: [sequence, outcome], for a table, or an environment that ignores its key.
        outcomes: What those columns are: a table's states or observations, or an environment's
            observations along a leading axis.
        means: [sequence, dim], if the outcomes are Gaussian. Angles are wrapped.
        covariances: [dim, dim]: the sensor's noise.
        samples: For a random or learned model, observations with the leading axes
            [sequence, sample], with the sensor's noise.
        failed: Whether each sequence, or each sample, failed. All that did are one outcome, and
            their means and samples mean nothing.
        source: The model and the state.
    """

    sequences: AnyArray
    source: tuple = eqx.field(repr=False)
    probabilities: AnyArray = None
    outcomes: AnyArray = None
    means: AnyArray = None
    covariances: AnyArray = None
    samples: AnyArray = None
    failed: AnyArray = None


def _of_table(model: Any, state: np.ndarray, horizon: int) -> dict[str, Any]:
    rows, support = np.ones((1, 1)), state[None]
    for table, actions in model.stages(horizon):
        part = table.matrix()[(support[:, None] * actions + np.arange(actions)).ravel()]
        after = np.unique(part.indices)
        checks.require_room(
            len(rows) * actions * len(after), "the channel", "shorten the horizon", 2**27
        )
        rows = (rows @ part[:, after].reshape(len(support), -1)).reshape(-1, len(after))
        support = after
    return {"probabilities": rows, "outcomes": support}


@kernels.kernel
def _ends(model: Model, state: PyTree, keys: Array | None, *, horizon: int, code: str) -> tuple:
    def along(key: Any) -> tuple:
        def move(state: PyTree, action: Array, time: Any) -> PyTree:
            own = jax.random.fold_in(key, time)
            if model.noisy:
                return model.perturbed(state, action, jax.random.normal(own, state.shape))
            return model.sample(state, action, own)

        leaves = tree.expand(model, state, horizon, move=None if key is None else move)
        if model.sensor_std is None:
            return jax.vmap(model.observe)(leaves.state), leaves.failed
        seen = rounding.observed(model, leaves)
        if key is not None:
            seen += model.sensor_std * jax.random.normal(jax.random.fold_in(key, 2**31), seen.shape)
        return seen, leaves.failed

    return along(None) if keys is None else jax.vmap(along, out_axes=1)(keys)


@checks.standard_promotion()
def channel(
    model: Model, state: Any, horizon: int = 3, *, samples: int = 1024, key: Any = 0
) -> Channel:
    """The action sequences from a state, and the distribution of what is seen after each.

    It is the truth to score an estimator against. `mutual_information` takes it.

    Args:
        samples: For each sequence, where outcomes are neither a table nor exactly Gaussian.
            All sequences share each sample's noise, but for the sensor's.
        key: A seed or a `jax.random` key, for those.
    """
    state, horizon = one_state(model, state), checks.whole_number(horizon, "horizon")
    model.require_list("channel")
    tree.count_sequences(model.num_actions, horizon, way_out="or map the empowerment")
    sequences = tree.sequences(model.num_actions, horizon)
    known: dict[str, Any] = {"sequences": sequences, "source": (model, state)}
    (ready, facts), keys = model.ready(state), None
    if checks.is_traced(model, state) and model.sensor_std is None and not facts.draws:
        raise TypeError("the number of distinct outcomes must be known, so this cannot be traced")
    if model.tabular:
        return Channel(**known, **_of_table(model, state, horizon))
    if model.noisy or facts.draws:
        keys = jax.random.split(checks.as_key(key), checks.whole_number(samples, "samples"))
        checks.require_room(
            len(sequences) * samples * tree.size_of(state), "the samples", "ask for fewer", 2**27
        )
    seen, failed = _ends(ready, state, keys, horizon=horizon, code=facts.digest)
    if keys is not None:
        return Channel(**known, samples=seen, failed=failed)
    if model.sensor_std is not None:
        noise = jnp.diag(jnp.broadcast_to(model.sensor_std, seen.shape[1]) ** 2)
        return Channel(**known, means=seen, covariances=noise, failed=failed)
    marks = np.column_stack(jax.vmap(hashing.hash_of)(seen)).astype(np.int64)
    marks[np.asarray(failed)] = -1
    _, firsts, columns = np.unique(marks, axis=0, return_index=True, return_inverse=True)
    checks.require_room(len(columns) * len(firsts), "the channel", "shorten the horizon", 2**27)
    outcomes = jax.tree.map(lambda x: x[firsts], seen)
    rows = (columns.reshape(-1, 1) == np.arange(len(firsts))).astype(float)
    return Channel(**known, probabilities=rows, outcomes=outcomes, failed=failed)
