"""What can be asked of a model, as `quantity=`."""

from jempower.quantities.closed_loop import ClosedLoop, Skills
from jempower.quantities.cumulative import Cumulative
from jempower.quantities.effective import Effective
from jempower.quantities.linearised import Linearised
from jempower.quantities.open_loop import OpenLoop

__all__ = ["ClosedLoop", "Cumulative", "Effective", "Linearised", "OpenLoop", "Skills"]
