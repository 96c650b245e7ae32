"""Computing a map tile by tile, on every thread of every process, in memory or into a store."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jempower import checks
from jempower.maps.job import Job
from jempower.maps.result import EmpowermentMap
from jempower.maps.tiles import Tiles
from jempower.numerics.pytrees import replaced
from jempower.quantities.empowerment import refuse_if_too_large
from jempower.results import Result, join
from jempower.runtime import hosts
from jempower.runtime.workers import even_chunk, progress_bar, run_chunks
from jempower.shortfalls import THIN, shortfalls, warn_once

MAX_KEPT_BYTES = 2**31
# A value this near its ceiling only counts outcomes.
CEILING_MARGIN = 0.01
# Processes meet after each thread has done this many tiles: seldom enough that they lose little by
# waiting, and often enough that no wait runs into a time limit.
TILES_IN_A_ROUND = 32


class Memory:
    """Collects the tiles in arrays."""

    def __init__(self, job: Job, chunk: int) -> None:
        self.tiles = Tiles((job.total,), (chunk,))
        self.arrays = {name: np.empty(job.total, dtype) for name, dtype in job.fields.items()}
        self.kept: dict[int, Result] = {}

    def pending(self) -> np.ndarray:
        return np.arange(self.tiles.total)

    def write(self, tile: int, found: Result) -> None:
        for name, array in self.arrays.items():
            array[self.tiles.slices(tile)] = getattr(found, name)
        if found.distribution is not None:
            size = sum(x.nbytes for x in jax.tree.leaves(found)) / len(found.value)
            if size * (total := self.tiles.shape[0]) > MAX_KEPT_BYTES:
                raise checks.TooLargeError(
                    f"keeping the distributions of {total:,} states needs "
                    f"{size * total / 2**30:,.1f} GiB; map fewer, or leave distributions=False"
                )
            self.kept[tile] = found

    def gather(self) -> Result:
        kept = [self.kept[tile] for tile in sorted(self.kept)]
        return Result(**(vars(join(kept)) if kept else {}) | self.arrays)


def _require_one_job(identity: dict[str, Any]) -> None:
    told = hosts.share(lambda: {"identity": json.dumps(identity)})
    for process, other in enumerate(json.loads(str(x["identity"])) for x in told):
        if changed := [key for key in identity | other if identity.get(key) != other.get(key)]:
            raise ValueError(
                f"process {process} was given another map, which differs in {', '.join(changed)}; "
                "to map in each process on its own, call it inside jax.default_device"
            )


def _open(job: Job, out: str | os.PathLike | None) -> Any:
    """Where the tiles go. The first process decides their size."""
    processes, identity = hosts.place()[1], {}
    chunk = even_chunk(job.total, job.executor.chunk, processes, job.executor.grain)
    if processes > 1 or out is not None:
        identity = job.identity()
        _require_one_job(identity | {"out": out is not None})
    if out is None:
        return Memory(job, int(hosts.from_first(lambda: {"chunk": chunk})["chunk"]))
    from jempower.maps import store  # Late, since Zarr and xarray are slow to import.

    hosts.from_first(lambda: store.prepare(out, job, identity, chunk))
    hosts.share(lambda: store.require_visible(out))
    return store.Store(out, job)


def compute(
    job: Job, progress: bool | None, out: str | os.PathLike | None = None, weights: bool = False
) -> EmpowermentMap:
    """Solve every state that is not yet in `out`, and warn of what missed its tolerance."""
    (me, processes), sink, chunk = hosts.place(), _open(job, out), job.executor.chunk
    threads, ceilings = job.executor.threads, []
    job.executor.plan_for(job.total, job.states_at)
    if out is not None:
        hosts.from_first(lambda: sink.verify(job))
    plan = hosts.from_first(lambda: {"pending": sink.pending(), "threads": threads})

    def fill(tiles: np.ndarray, advance: Callable[[float], None]) -> dict[str, np.ndarray]:
        """Compute and write these tiles. Gives what other processes could not otherwise see."""
        news: dict[str, np.ndarray] = {}

        def work(index: int, _: int, still_wanted: Callable[[float], None]) -> None:
            tile, parts = int(tiles[index]), []
            span = sink.tiles.span(tile)
            for start in span[::chunk]:
                still_wanted(0)
                part = job.solve(np.arange(start, min(start + chunk, span.stop)), weights)
                if part.ceiling is not None:
                    ceilings.append(
                        (
                            np.sum(
                                part.value
                                > np.where(part.ceiling > 0, part.ceiling - CEILING_MARGIN, np.inf)
                            ),
                            len(part.value),
                        )
                    )
                parts.append(replaced(part, ceiling=None))
                if start == 0:
                    refuse_if_too_large(parts[0].status, job.model)
                advance(len(parts[-1].value) * processes)
            sink.write(tile, found := join(parts))
            if processes > 1 and out is None:
                news.update({f"{tile} {key}": x for key, x in vars(found).items() if x is not None})

        run_chunks(work, len(tiles), 1, threads=threads)
        return news

    pending = plan["pending"]
    turn = int(plan["threads"]) * TILES_IN_A_ROUND * processes if processes > 1 else job.total + 1
    with progress_bar(job.total, progress if me == 0 else False, "States") as advance:
        if out is not None:
            advance(job.total - sum(len(sink.tiles.span(tile)) for tile in pending.tolist()))
        for start in range(0, len(pending), turn):
            mine = pending[start : start + turn][me::processes]
            told: dict[int, dict[str, np.ndarray]] = {}
            for news in hosts.share(functools.partial(fill, mine, advance)):
                for key, array in news.items():
                    told.setdefault(int(key.split()[0]), {})[key.split()[1]] = array
            for tile, fields in told.items():
                sink.write(tile, Result(**fields))
    found = sink.gather()
    if out is not None:
        hosts.from_first(lambda: sink.mark(complete=True))
    result = job.result(found)
    remarks, (count, solved) = shortfalls(result), np.reshape(ceilings, (-1, 2)).sum(0, dtype=int)
    if 2 * count > solved > 1 and (advice := job.executor.method.ceiling_advice):
        remarks.append(f"{count:,} of {solved:,} states are at the ceiling, {advice}")
    if 2 * (thin := result.thin_count) > job.total:
        remarks.append(f"at {thin:,} of {job.total:,} states {THIN}")
    warn_once(remarks)
    return result
