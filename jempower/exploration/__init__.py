"""Exploration: agents that learn a world by information gain, or by empowerment."""

from jempower.exploration.gains import (
    entropy_change,
    information_gain,
    kl_change,
    probability_change,
)
from jempower.exploration.grid_rmax import rmax
from jempower.exploration.optimist import optimistic
from jempower.exploration.planning import empowered, planner
from jempower.exploration.results import Exploration
from jempower.exploration.runs import run, stream
from jempower.exploration.tabular import Explorer, random, rdia

__all__ = [
    "Exploration",
    "Explorer",
    "empowered",
    "entropy_change",
    "information_gain",
    "kl_change",
    "optimistic",
    "planner",
    "probability_change",
    "random",
    "rdia",
    "rmax",
    "run",
    "stream",
]
