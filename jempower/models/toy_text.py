"""Reading Gymnasium's toy-text environments. Gymnasium itself is not imported."""

from typing import Any

import numpy as np

from jempower.models.layout import FLOOR, Layout, taxi_layout


def read_table(env: Any) -> tuple[list, list]:
    """Successors and probabilities as nested lists, with terminal states made absorbing."""
    env = getattr(env, "unwrapped", env)
    if not hasattr(env, "P"):
        raise ValueError(
            f"{type(env).__name__} has no transition table P; only toy-text environments, such as "
            "FrozenLake, Taxi and CliffWalking, have one"
        )
    if getattr(env, "fickle_passenger", False):
        raise ValueError(
            "a fickle passenger is not in the Taxi's table; use fickle_passenger=False"
        )
    table = [[env.P[s][a] for a in range(len(env.P[s]))] for s in range(len(env.P))]
    terminal = {
        after
        for state in table
        for row in state
        for chance, after, _, done in row
        if done and chance
    }
    for s in terminal & set(range(len(table))):
        table[s] = [[(1.0, s)]] * len(table[s])
    successors, probabilities = (
        [[[entry[field] for entry in row] for row in state] for state in table] for field in (1, 0)
    )
    return successors, probabilities


def layout(env: Any) -> Layout | None:
    """The drawing of one of Gymnasium's own environments."""
    env = getattr(env, "unwrapped", env)
    kind = type(env).__name__
    if kind == "TaxiEnv":
        return taxi_layout()
    if kind == "FrozenLakeEnv":
        letters = np.where(env.desc == b"F", FLOOR, env.desc.astype(str))
    elif kind == "CliffWalkingEnv":
        letters = np.full(env.shape, FLOOR)
        letters[-1] = ["S", *"C" * (env.shape[1] - 2), "G"]
    else:
        return None
    return Layout.of(tuple(map("".join, letters)))
