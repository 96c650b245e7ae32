"""What can be asked of a model, as `quantity=`."""

from jempower.quantities.linearised import Linearised
from jempower.quantities.open_loop import OpenLoop

__all__ = ["Linearised", "OpenLoop"]
