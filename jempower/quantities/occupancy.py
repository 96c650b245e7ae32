"""What the discounted quantities of tables share."""

from typing import Any

import numpy as np

from jempower import checks
from jempower.base import Model


def require_table(model: Model, name: str) -> None:
    if not model.tabular:
        raise TypeError(
            f"{name} is for a TabularMDP, and got {model!r:.60}. Make one with "
            "TabularMDP.from_function, or use OpenLoop, which serves every model"
        )


def as_discount(discount: Any) -> float:
    found = checks.as_floats(discount, "discount")
    if checks.is_traced(found) or found.ndim or not 0 <= found < 1:
        raise ValueError(f"discount must be a number from 0 up to but not 1, got {discount}")
    return float(found)


def discounted(model: Any, policy: np.ndarray, discount: float) -> Any:
    """The LU factors of I - discount * P, where P is the chain that the policy makes."""
    from scipy.sparse import csc_array
    from scipy.sparse.linalg import splu

    table, states = model.transitions.matrix(), np.arange(len(policy))
    pairs = np.arange(policy.size).repeat(np.diff(table.indptr))
    chances = policy.ravel()[pairs] * table.data
    taken = chances != 0
    entries = np.append(np.ones(len(states)), -discount * chances[taken])
    rows, columns = (np.append(states, x[taken]) for x in (pairs // policy.shape[1], table.indices))
    return splu(csc_array((entries, (rows, columns)), shape=(len(states),) * 2))
