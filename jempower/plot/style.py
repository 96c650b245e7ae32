"""What all pictures share."""

from typing import Any

import matplotlib

# Users' names and units are shown as typed: a $ starts no formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
COLOURS = matplotlib.colormaps["viridis"].with_extremes(bad="lightgrey")
