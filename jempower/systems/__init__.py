"""Ready-made models."""

from jempower.systems.acrobot import acrobot
from jempower.systems.bicycle import bicycle
from jempower.systems.cartpole import cartpole
from jempower.systems.chain import chain
from jempower.systems.grids import box_world, grid_world, taxi
from jempower.systems.pendulum import pendulum

__all__ = ["acrobot", "bicycle", "box_world", "cartpole", "chain", "grid_world", "pendulum", "taxi"]
