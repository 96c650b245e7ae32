"""Ready-made models."""

from jempower.systems.acrobot import acrobot
from jempower.systems.cartpole import cartpole
from jempower.systems.grids import box_world, grid_world, taxi
from jempower.systems.pendulum import pendulum

__all__ = ["acrobot", "box_world", "cartpole", "grid_world", "pendulum", "taxi"]
