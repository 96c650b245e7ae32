"""Control without rewards, and optimal control to compare it with."""

from jempower.control.agents import Agent, Decision
from jempower.control.episodes import Episode, run
from jempower.control.following import follow
from jempower.control.gradient import gradient
from jempower.control.greedy import greedy
from jempower.control.value_iteration import value_iteration

__all__ = ["Agent", "Decision", "Episode", "follow", "gradient", "greedy", "run", "value_iteration"]
