"""Ready-made models."""

from jempower.systems.acrobot import acrobot
from jempower.systems.pendulum import pendulum

__all__ = ["acrobot", "pendulum"]
