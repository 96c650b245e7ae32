"""Pictures. Each function takes matplotlib axes, or makes some, and returns them."""

from jempower.plot.maps import empowerment_map
from jempower.plot.predictions import prediction

__all__ = ["empowerment_map", "prediction"]
