"""Helpers shared by the benchmarks."""

import importlib
import json
import platform
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

from jempower.runtime.devices import thread_count

# The tests' independent answers and random problems serve the benchmarks too.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
problems, reference, reference_gp = map(
    importlib.import_module, ("problems", "reference", "reference_gp")
)


def timed(function):
    """The function's result, and the seconds that it took."""
    began = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - began


def in_new_process(function, *arguments):
    """Call a function of the running script, which must `serve`, with nothing compiled yet."""
    line = [sys.executable, sys.argv[0], "--call", function.__name__, json.dumps(arguments)]
    return json.loads(subprocess.check_output(line).splitlines()[-1])


def serve(functions):
    """In a process that `in_new_process` started, make the call and exit."""
    if sys.argv[1:2] == ["--call"]:
        print(json.dumps(functions[sys.argv[2]](*json.loads(sys.argv[3]))))
        sys.exit()


def machine():
    return (
        f"{jax.devices()[0].device_kind} ({platform.machine()}), {thread_count()} threads, "
        f"Python {platform.python_version()}, jax {jax.__version__}"
    )


def balanced_from(up):
    """The step from which `up` holds to the end, along its last axis."""
    return (~up * (1 + np.arange(up.shape[-1]))).max(-1)
