"""A simulator whose parameters and noise differ from state to state, in one compiled kernel."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

NOISES = ("sensor_std", "process_std")


def name_of(path: tuple) -> str:
    """The axis that sweeps this leaf of `params`: its keys, joined by underscores."""
    name = jax.tree_util.keystr(path, simple=True, separator="_")
    return name if name.isidentifier() and name not in NOISES else f"params_{name}".rstrip("_")


def for_sweep(model: Any, axes: dict[str, np.ndarray]) -> Any:
    """The model to compile for, which has room for the most noise in the sweep."""
    params = [] if model.learned else jax.tree.leaves_with_path(model.params)
    known = [*NOISES, *(name_of(path) for path, leaf in params if not np.ndim(leaf))]
    for name in axes:
        if known.count(name) != 1:
            raise ValueError(
                f"{name!r} is not one number to sweep; the model has {', '.join(known)}"
            )
    if not model.learned:
        # An integer stays one if it can, since it may count something.
        def first(path: tuple, leaf: Any) -> Any:
            if (values := axes.get(name_of(path))) is None:
                return leaf
            whole = (
                leaf.dtype.kind in "iu" and (values % 1 == 0).all() and abs(values).max() < 2**24
            )
            return np.array(values[0], int if whole else float)

        least = jax.tree.map_with_path(first, model.params)
        model = model.replace(params=model.completed(least))  # It may refuse them.
    noises = {name: axes[name] for name in NOISES if name in axes}
    for name, values in noises.items():
        model.replace(**{name: values[0]})  # The least is the one that may be refused.
    return model.replace(**{name: values[-1] or 1.0 for name, values in noises.items()})


def swept(model: Any, values: dict[str, Array]) -> Any:
    """The model with these values, which may be traced, for its swept numbers."""
    values = dict(values)
    changes = {name: values.pop(name) for name in NOISES if name in values}
    if values:
        params = jax.tree.map_with_path(
            lambda path, x: jnp.asarray(values.get(name_of(path), x), jnp.result_type(x)),
            model.params,
        )
        changes["params"] = model.completed(params)
    return eqx.tree_at(lambda m: [getattr(m, key) for key in changes], model, [*changes.values()])
