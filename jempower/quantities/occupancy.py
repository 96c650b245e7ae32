"""What the discounted quantities of tables share."""

from typing import Any

import numpy as np

from jempower import checks
from jempower.base import Model
from jempower.models.sparse import compressed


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


def averaging(policy: np.ndarray) -> Any:
    """The sparse [state, state * action] matrix that takes the mean over each state's actions."""
    states, actions = policy.shape
    return compressed((policy.ravel(), np.arange(policy.size), np.arange(states + 1) * actions))


def discounted(model: Any, policy: np.ndarray, discount: float) -> Any:
    """The LU factors of I - discount * P, where P is the chain that the policy makes."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    chain = averaging(policy) @ model.transitions.matrix()
    return splu((sparse.eye_array(len(policy)) - discount * chain).tocsc())
