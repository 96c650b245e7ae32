"""Cutting a map into the pieces that are computed and stored as one."""

import math
from typing import NamedTuple


class Tiles(NamedTuple):
    """Boxes of an array, each of which is also one stretch of it in row-major order."""

    shape: tuple[int, ...]
    box: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], most: int) -> "Tiles":
        """Boxes of about equal size, with at most so many entries."""
        box: list[int] = []
        for length in reversed(shape):
            cuts = max(math.ceil(length / most), 1)
            box.insert(0, max(math.ceil(length / cuts), 1))
            most = most // box[0] if cuts == 1 else 1
        return cls(shape, tuple(box))

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(math.ceil(n / side) for n, side in zip(self.shape, self.box, strict=True))

    @property
    def total(self) -> int:
        return math.prod(self.counts)

    def position(self, tile: int) -> list[int]:
        """Which box it is along each axis."""
        counts = self.counts
        return [tile // math.prod(counts[k + 1 :]) % count for k, count in enumerate(counts)]

    def slices(self, tile: int) -> tuple[slice, ...]:
        sides = zip(self.position(tile), self.box, self.shape, strict=True)
        return tuple(slice(k * side, min((k + 1) * side, n)) for k, side, n in sides)

    def span(self, tile: int) -> range:
        """Its entries' numbers."""
        start, size = 0, 1
        for part, length in zip(self.slices(tile), self.shape, strict=True):
            start, size = start * length + part.start, size * (part.stop - part.start)
        return range(start, start + size)
