import gc
import math
import os
import shlex
import shutil
import sys
from pathlib import Path

import jax
import problems
import pytest
from hypothesis import settings

import jempower as jem
from jempower import cli
from jempower.numerics import xla
from jempower.runtime import kernels, pure

os.environ["MPLBACKEND"] = "agg"
HAS_GPU = bool(shutil.which("nvidia-smi"))
for setting in shlex.split(Path(__file__).with_name("quick.env").read_text(), comments=True):
    name, value = setting.split("=", 1)
    if not (HAS_GPU and name == "XLA_FLAGS"):
        os.environ.setdefault(name, value)
gc.set_threshold(200_000)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory, worker_id):
    """One cache for this run's workers and commands, since compiling is most of its time."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base if worker_id == "master" else base.parent) / "compiled")
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", folder)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session", autouse=True)
def compiler_goes_first(worker_id):
    """A worker gives way to XLA's compiling threads, which saves a quarter of their time.

    XLA builds a new MLIR context for each fusion that it hands out while the others are busy.
    """
    if worker_id != "master" and hasattr(os, "SCHED_IDLE") and not HAS_GPU:
        jax.jit(lambda x: x * x + 1)(1.0)  # Their pool starts at the usual priority.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def optimised(monkeypatch):
    """The library's own level of optimisation, in place of the tests' quick one."""
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    xla.cpu_options.cache_clear()
    yield
    xla.cpu_options.cache_clear()


@pytest.fixture
def first_plan(monkeypatch):
    """Traced calls compile only their first plan, for a test whose states need no other.

    A state that does need one is `PLAN_TOO_SMALL`. The kernels are kept from other tests.
    """
    walk = pure.walk
    monkeypatch.setattr(pure, "walk", lambda *arguments: walk(*arguments[:4], sparing=True))
    monkeypatch.setattr(kernels, "_cache", kernels._cache.copy())


@pytest.fixture
def compilations():
    """A list that gains an entry whenever JAX lowers a function for compiling."""
    events = []

    def listen(name, seconds, **details):
        if name == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def learned_pendulum():
    pendulum = jem.systems.pendulum()
    data = problems.random_transitions(pendulum, 400, [math.pi, 10])
    labels = {key: getattr(pendulum, key) for key in ("periods", "names", "units", "region")}
    return jem.gp.fit(*data, sensor_std=0.1, **labels)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, and gives its exit code and its two outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["jempower", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or 0, *capsys.readouterr()

    return run
