"""Large maps: their time and peak memory, their use of cores, and what a kill costs them.

    python benchmarks/scale.py [sizes] [memory] [cores] [kills]

Each map runs in a fresh process. `cores` needs Linux.
"""

import os
import random
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import in_new_process, machine, serve, timed

import jempower as jem
from jempower.maps.store import Store

KILLS, KILLED_SIDE = 20, 400


def peak_memory():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def pendulum(side, horizon=3, out=None):
    model = jem.systems.pendulum()
    # So that sizes compare without compiling.
    jem.empowerment_map(model, jem.Grid.of(model, 200), horizon)
    grid = jem.Grid.of(model, side)
    result, seconds = timed(lambda: jem.empowerment_map(model, grid, horizon, out=out))
    return seconds, peak_memory(), repr(result)


def maze(side, slip, horizon):
    """A tenth of the cells are walls, at random."""
    cells = np.where(np.random.default_rng(0).random((side, side)) < 0.1, "#", ".")
    drawing = "\n".join(map("".join, cells))
    result, seconds = timed(
        lambda: jem.empowerment_map(jem.systems.grid_world(drawing, slip=slip), horizon=horizon)
    )
    return seconds, peak_memory(), repr(result)


def report(name, *call):
    print("{}: {:.1f} s, {:.2f} GB; {}".format(name, *in_new_process(*call)), flush=True)


def sizes():
    report("deterministic 100 x 100 maze, horizon 30", maze, 100, 0, 30)
    report("slippery 300 x 300 maze, horizon 3", maze, 300, 0.2, 3)


def memory():
    for side in 317, 1000, 3163:
        with tempfile.TemporaryDirectory() as folder:
            name = f"pendulum, horizon 2, {side**2:,} states into a store"
            report(name, pendulum, side, 2, f"{folder}/run.zarr")


def cores():
    """The child inherits the cores that it may use."""
    allowed, seconds = sorted(os.sched_getaffinity(0)), {1: [], 2: []}
    for count in (1, 2) * 3:
        os.sched_setaffinity(0, allowed[:count])
        seconds[count].append(in_new_process(pendulum, 317)[0])
    os.sched_setaffinity(0, allowed)
    one, two = map(statistics.median, seconds.values())
    print(f"10^5 states: {one:.1f} s on one core, {two:.1f} s on two; ratio {one / two:.2f}")


def logged(out, largest_file=None):
    """Map into a store. A log beside it gains a line as it begins, and for each computed tile."""
    write, model = Store.write, jem.systems.pendulum()
    with open(f"{out}.log", "a", buffering=1) as log:

        def logging(store, tile, found):
            log.write(f"{tile}\n")
            if largest_file and tile == store.tiles.total // 2:
                resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
            write(store, tile, found)

        Store.write = logging
        log.write("begin\n")
        try:
            jem.empowerment_map(model, jem.Grid.of(model, KILLED_SIDE), 2, out=out)
        except OSError as error:
            return str(error)


def kills():
    def same(out):
        found, fields = jem.load_map(out), ("value", "error", "status")
        return all(np.array_equal(getattr(found, x), getattr(expected, x)) for x in fields)

    def redone(out):
        tiles = Path(f"{out}.log").read_text().replace("begin", "").split()
        return len(tiles) - len(set(tiles))

    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{folder}/cache")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        in_new_process(logged, f"{folder}/first.zarr")
        in_new_process(logged, out := f"{folder}/unbroken.zarr")
        expected = jem.load_map(out)
        span = os.stat(f"{out}.log").st_mtime - os.stat(f"{out}/angle/zarr.json").st_mtime
        outcomes = []
        while len(outcomes) < KILLS:
            out = tempfile.mkdtemp(dir=folder) + "/run.zarr"
            child = subprocess.Popen([sys.executable, __file__, "--call", "logged", f'["{out}"]'])
            while child.poll() is None and not os.path.exists(f"{out}.log"):
                time.sleep(0.01)
            time.sleep(rng.uniform(0, span + 0.5))
            child.kill()
            if child.wait() == -signal.SIGKILL:
                done = len(Path(f"{out}.log").read_text().split()) - 1
                in_new_process(logged, out)
                outcomes.append((same(out), redone(out), done))
        agree, repeats, reached = zip(*outcomes, strict=True)
        print(
            f"{KILLS} kills, after {sorted(reached)} tiles: {sum(agree)} resumed to the same bits, "
            f"and at most {max(repeats)} tiles were computed twice"
        )
        print(in_new_process(logged, out := f"{folder}/full.zarr", 2000))
        in_new_process(logged, out)
        print(f"after that error: the same bits {same(out)}, {redone(out)} tiles computed twice")


if __name__ == "__main__":
    serve(globals())
    print(machine(), flush=True)
    for name in sys.argv[1:] or ["sizes", "memory", "cores", "kills"]:
        globals()[name]()
