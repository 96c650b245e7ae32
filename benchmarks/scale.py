"""Time and peak memory of large maps, each in a fresh process.

python benchmarks/scale.py
"""

import resource
import subprocess
import sys

import numpy as np
from common import machine, timed

import jempower as jem


def pendulum(*shape):
    model = jem.systems.pendulum()
    jem.empowerment_map(model, jem.Grid.of(model, 100))  # So that sizes compare without compiling.
    return lambda: jem.empowerment_map(model, jem.Grid.of(model, shape))


def maze(side, slip, horizon):
    """A tenth of the cells are walls, at random."""
    cells = np.where(np.random.default_rng(0).random((side, side)) < 0.1, "#", ".")
    drawing = "\n".join(map("".join, cells))
    return lambda: jem.empowerment_map(jem.systems.grid_world(drawing, slip=slip), horizon=horizon)


JOBS = {
    "pendulum, 10^5 states, warm": lambda: pendulum(250, 400),
    "pendulum, 10^6 states, warm": lambda: pendulum(1000, 1000),
    "deterministic 100 x 100 maze, horizon 30": lambda: maze(100, 0, 30),
    "slippery 300 x 300 maze, horizon 3": lambda: maze(300, 0.2, 3),
}

if __name__ == "__main__":
    if len(sys.argv) > 1:
        result, seconds = timed(JOBS[sys.argv[1]]())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            1e9 if sys.platform == "darwin" else 1e9 / 1024
        )
        print(f"{sys.argv[1]}: {seconds:.1f} s, {peak:.2f} GB; {result}")
    else:
        print(machine(), flush=True)
        for name in JOBS:
            subprocess.run([sys.executable, __file__, name], check=True)
