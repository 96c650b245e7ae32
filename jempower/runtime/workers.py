"""Running chunks of work on all cores, with a progress bar when it takes long."""

import collections
import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

import jax

from jempower.numerics.vmaps import BLOCK
from jempower.runtime.devices import cores, devices, in_lockstep, thread_count

QUIET_SECONDS = 2.0
SETTINGS = [x for x in vars(jax).values() if type(x) is type(jax.enable_x64)]


def with_settings(function: Callable) -> Callable:
    """`function`, to run in another thread under the settings of JAX that hold in this one."""
    settings = [(x, x.value) for x in SETTINGS]

    def run(*arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                if setting.value != value:
                    stack.enter_context(setting(value))
            return function(*arguments)

    return run


def side_by_side(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each task's result. XLA compiles one kernel on about two cores, so four can take two."""
    if len(tasks) < 2 or cores() < 4:
        return [task() for task in tasks]
    with ThreadPoolExecutor(cores() // 2) as pool:
        return [x.result() for x in [pool.submit(with_settings(task)) for task in tasks]]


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
    if most < unit or (in_lockstep() and processes == 1):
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

    def report(done: float) -> None:
        if ended.is_set():
            raise CancelledError
        advance(done)

    def task(start: int) -> None:
        stop = min(start + chunk, total)
        try:
            work(start, stop, report)
        except CancelledError:  # The error that ended the run is the one to raise.
            return
        except Exception:
            ended.set()
            raise

    ended = threading.Event()
    with progress_bar(total, progress, label) as advance:
        if 0 < total <= chunk:  # A new thread would cost a small job most of its time.
            with jax.core.eval_context():
                return task(0)
        threads, inherited = threads or thread_count(), with_settings(task)
        pool = ThreadPoolExecutor(threads)
        queue: collections.deque[Future[None]] = collections.deque()
        try:
            for start in range(0, total, chunk):
                queue.append(pool.submit(inherited, start))
                if len(queue) > 4 * threads:
                    queue.popleft().result()
            while queue:
                queue.popleft().result()
        finally:
            ended.set()
            pool.shutdown(cancel_futures=True)
