"""How many members an accelerator runs at once: enough for the work, and no more than fit.

A spare lane does the full work of a member, and each width is compiled on its own. So the widths
are few, and the widest that wastes little is taken.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from jempower.runtime import devices, kernels

MOST_LANES, MOST_PLACES = 2**14, 2**16
WIDTHS = 4096, 1024, 256, 64, 16, 4, 1
# Spare lanes may add this share of the members, or that share of the batch.
SPARE, SPARE_OF_BATCH = 0.25, 1 / 16

# For each kind of call, the most lanes that fit in memory.
_limits: dict[Hashable, int] = {}


def places_for(count: int, most: int) -> int:
    """A batch's size on a device. It has four binary digits, so that nearby jobs share kernels."""
    unit = 2 ** max(count.bit_length() - 4, 0)
    return min(max(-(-count // unit) * unit, 1), most)


def width(members: int, places: int, most: int) -> int:
    """The lanes for so many members of a batch."""
    whole = -(-places // -(-places // most))
    allowed = max(SPARE * members, SPARE_OF_BATCH * places)
    return next(n for n in (whole, *WIDTHS) if n <= whole and -members % n <= allowed)


class Fitted:
    """A kernel's call, with as many lanes as the compiler's account of its memory allows."""

    one_core = True  # It need not wait for other large kernels.

    def __init__(
        self, make: Callable[[int], kernels.Call], members: int, places: int, most: int
    ) -> None:
        self._make, self._sizes, self._most = make, (members, places), max(min(most, MOST_LANES), 1)
        self._kind = make(1).key, devices.budget()
        self._choose()

    def _choose(self) -> None:
        self.lanes = width(*self._sizes, min(self._most, _limits.get(self._kind, MOST_LANES)))
        self._call = self._make(self.lanes)
        self.kernel, self.shapes = self._call.kernel, self._call.shapes

    def _narrow(self, factor: float) -> None:
        _limits[self._kind] = 2 ** (max(int(self.lanes * factor), 1).bit_length() - 1)
        self._choose()

    def compile(self) -> Any:
        while True:
            compiled = self._call.compile()
            found = compiled.memory_analysis()
            needed = 0 if found is None else found.temp_size_in_bytes + found.output_size_in_bytes
            if needed <= devices.budget() or self.lanes == 1:
                return compiled
            self._narrow(devices.budget() / needed)

    def run(self) -> Any:
        while True:
            try:
                if not self.kernel.is_compiled:
                    self.compile()
                return jax.block_until_ready(self._call.run())
            except jax.errors.JaxRuntimeError as error:  # Another program may hold the memory.
                if "RESOURCE_EXHAUSTED" not in str(error) or self.lanes == 1:
                    raise
                self._narrow(0.5)
