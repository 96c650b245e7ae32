"""Pictures. Each function takes matplotlib axes, or makes some, and returns them."""

from jempower.plot.episodes import animation, episode, phase
from jempower.plot.explorations import exploration
from jempower.plot.maps import empowerment_map
from jempower.plot.predictions import prediction

__all__ = ["animation", "empowerment_map", "episode", "exploration", "phase", "prediction"]
