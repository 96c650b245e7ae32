"""Running chunks of work on all cores, with a progress bar when it takes long."""

import collections
import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import jax

from jempower.models.capture import LAPACK
from jempower.runtime.batching import BLOCK, accelerator_room, devices

QUIET_SECONDS = 2.0


def thread_count(*codes: str) -> int:
    """One for each core. For an accelerator, two: one plans while the other's kernel runs.

    `codes` are the fingerprints of the functions to run. Before jaxlib 0.12, a batch of LAPACK
    calls blocks one of XLA's threads until others have done the work, so that as many such batches
    as cores wait for ever.
    """
    if accelerator_room():
        return 2
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    blocking = jax.__version_info__ < (0, 12) and any(LAPACK in code for code in codes)
    return max((cores - 1) // 2, 1) if blocking else cores


@contextlib.contextmanager
def progress_bar(total: int, wanted: bool | None, label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with each amount done. By default a bar needs a viewer."""
    if wanted is False or not (wanted or sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield lambda done: None
        return
    from tqdm import tqdm  # As plain text, which a notebook shows without widgets.

    layout = "{l_bar}{bar}| {n:,.0f}/{total:,} [{elapsed}<{remaining}]"
    options = {"leave": bool(wanted), "delay": 0 if wanted else QUIET_SECONDS}
    lock = threading.Lock()
    with tqdm(total=total, desc=label, bar_format=layout, **options) as bar:

        def report(done: float) -> None:
            with lock:
                bar.update(min(done, total - bar.n))  # Shares can add up to a rounding too much.

        yield report


def even_chunk(total: int, most: int, processes: int = 1, grain: int = BLOCK) -> int:
    """A chunk of at most `most` states, in whole grains, that keeps all threads equally busy."""
    unit, workers = grain * len(devices()), thread_count() * processes
    if most < unit:
        return most
    units = math.ceil(total / unit)
    rounds = max(math.ceil(units / (workers * (most // unit))), 2)
    return unit * max(math.ceil(units / (workers * rounds)), 1)


def run_chunks(
    work: Callable[[int, int, Callable[[float], None]], None],
    total: int,
    chunk: int,
    progress: bool | None = False,
    label: str = "States",
    threads: int | None = None,
) -> None:
    """Call `work(start, stop, report)` on each stretch of `range(total)`.

    XLA runs a small kernel on one core and releases the GIL meanwhile, so threads use every core
    without a global setting. Few chunks are queued, so an error or Ctrl-C ends the run soon.

    `report` takes each part of the stretch that is done, and ends the work if the run has ended.
    """
    # These settings are per thread.
    float64, device = jax.enable_x64.value, jax.default_device.value

    def report(done: float) -> None:
        if ended.is_set():
            raise CancelledError
        advance(done)

    def task(start: int) -> None:
        stop = min(start + chunk, total)
        try:
            with jax.enable_x64(float64), jax.default_device(device):
                work(start, stop, report)
        except CancelledError:  # The error that ended the run is the one to raise.
            return
        except Exception:
            ended.set()
            raise

    threads, ended = threads or thread_count(), threading.Event()
    queue: collections.deque[Future[None]] = collections.deque()
    with progress_bar(total, progress, label) as advance, ThreadPoolExecutor(threads) as pool:
        if 0 < total <= chunk:  # A new thread would cost a small job most of its time.
            with jax.core.eval_context():
                return task(0)
        try:
            for start in range(0, total, chunk):
                queue.append(pool.submit(task, start))
                if len(queue) > 4 * threads:
                    queue.popleft().result()
            while queue:
                queue.popleft().result()
        finally:
            ended.set()
            pool.shutdown(cancel_futures=True)
