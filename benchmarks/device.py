"""Maps on an accelerator: times if there is one, and otherwise counts for an H100.

    python benchmarks/device.py [--counts] [CASE ...]

Times are beside the baseline of maps.py on the same device, at its best batch size. Counts come
from compiled.py, which says what they need. For them, each map is planned as for an accelerator,
and solved on the CPU. Each loop's trips are counted in lockstep, on up to 512 of a kernel's states.
"""

import collections
import contextlib
import functools
import re
import statistics
import sys
import threading
import warnings
from unittest import mock

if COUNTS := "--counts" in sys.argv:
    import compiled

import jax
import jax.numpy as jnp
import maps
import numpy as np
from common import machine, timed

import jempower as jem
from jempower.channels import discrete, monte_carlo, solver
from jempower.runtime import batching, devices, kernels

PENDULUM, SAMPLE = jem.systems.pendulum(), 512


def network(width):
    shapes = (3, width), (width, width), (width, 2)
    weights = [np.random.default_rng(0).normal(size=shape) / shape[0] ** 0.5 for shape in shapes]

    def step(state, action, weights):
        return state + 0.2 * functools.reduce(
            lambda x, w: jnp.tanh(x @ w), weights, jnp.append(state, action)
        )

    return PENDULUM.replace(step=step, params=weights)


def learned():
    rng = np.random.default_rng(0)
    states, torques = rng.uniform(-1, 1, (400, 2)) * [np.pi, 10], rng.choice(PENDULUM.actions, 400)
    after = jax.vmap(PENDULUM.step)(states, torques)
    return jem.gp.fit(states, torques, after, sensor_std=0.1, periods=PENDULUM.periods)


# Each gives a model, its states or the points on each axis of its grid, and the horizon.
CASES = {
    "pendulum": lambda: (PENDULUM, 100, 3),
    "pendulum-million": lambda: (PENDULUM, 1000, 3),
    "pendulum-three": lambda: (PENDULUM, np.eye(3, 2), 3),
    "acrobot": lambda: (jem.systems.acrobot(), 32, 5),
    "learned": lambda: (learned(), 32, 3),
    "noisy": lambda: (PENDULUM.replace(process_std=[0, 0.05]), 32, 3),
    "taxi": lambda: (jem.systems.taxi(), None, 3),
}
# These are only sized: as far as the kernel of this number, after the pilot's.
LARGE = {
    "network-1024": (lambda: (network(1024), 300, 3), 1),
    "network-2048": (lambda: (network(2048), 300, 3), 1),
    "rows-2048": (lambda: (PENDULUM.replace(actions=[-5.0, 4.0]), 100, 11), 2),
}


def mapper(model, points, horizon, **options):
    grid = jem.Grid.of(model, points) if isinstance(points, int) else points
    return functools.partial(jem.empowerment_map, model, grid, horizon, progress=False, **options)


class Sized(Exception):
    """The kernel that was to be sized has been."""


class Counter:
    """Stands in for `Batch.call`: it counts the accelerator's kernel, and gives the CPU's."""

    def __init__(self, last=None):
        self.plain, self.last, self.local = batching.Batch.call, last, threading.local()
        self.lock, self.known, self.calls = threading.Lock(), {}, 0
        self.lanes, self.totals, self.memory = collections.Counter(), np.zeros(3), 0

    def platform(self):
        return getattr(self.local, "platform", "gpu")

    @contextlib.contextmanager
    def on_cpu(self):
        self.local.platform = "cpu"
        yield
        self.local.platform = "gpu"

    def _trips(self, batch, function, shared, members, *settings):
        """For the while loops of a kernel, by their names: the trips of each in one entry to it."""
        entries, runs = collections.Counter(), collections.Counter()
        some = batch.places[members[:: -(-len(members) // SAMPLE)]]
        self.local.runs = entries, runs
        one = jax.vmap(lambda x: function(shared, x, None, *settings)[0])
        jax.block_until_ready(jax.jit(one)(jax.tree.map(lambda x: x[some], batch.arrays)))
        jax.effects_barrier()
        self.local.runs = None
        return {name: runs[name] / entries[name] for name in entries}

    def named(self, plain, body_at):
        """A loop that bears the name of its caller, and that counts its trips on request."""

        def loop(*arguments, **options):
            caller = sys._getframe(1)
            name, arguments = f"loop_{caller.f_code.co_name}_{caller.f_lineno}", list(arguments)
            if counters := getattr(self.local, "runs", None):
                step = arguments[body_at]

                def counted(*carry):
                    jax.debug.callback(lambda: counters[1].update([name]))
                    return step(*carry)

                jax.debug.callback(lambda: counters[0].update([name]))
                arguments[body_at] = counted
            with jax.named_scope(name):
                return plain(*arguments, **options)

        return loop

    def __call__(self, batch, function, shared, members, *settings, **options):
        with self.lock:
            call = self.plain(batch, function, shared, members, *settings, **options)[0]
            if call.kernel not in self.known:
                program = call.compile()
                self.memory = max(self.memory, program.memory_analysis().temp_size_in_bytes)
            if (calls := self.calls) == self.last:
                self.lanes[function.__name__] = call.lanes
                raise Sized
            groups, self.calls = -(-len(members) // call.lanes), calls + 1
            if call.kernel not in self.known and self.last is None:
                trips = self._trips(batch, function, shared, members, *settings)

                def times(line):
                    """The outermost is the loop over groups, of which one is counted."""
                    name = re.search(r'op_name="([^"]*)', line)[1]
                    return (
                        1
                        if name.count("while") == 1
                        else trips.get(re.findall(r"loop_\w+", name)[-1], 0)
                    )

                self.known[call.kernel] = np.array(compiled.count(program, times))
                print(
                    f"  {function.__name__} {settings[:1]}, {call.lanes} lanes: "
                    f"{self.known[call.kernel][1] / call.lanes / 1e6:.2f} MB a lane",
                    flush=True,
                )
            self.lanes[function.__name__] += groups * call.lanes
            self.totals += groups * self.known.get(call.kernel, 0)
        with self.on_cpu():
            call, slots = self.plain(batch, function, shared, members, *settings, **options)
            found = call.run()
        return mock.Mock(run=lambda: found), slots


def counts(name):
    make, last = LARGE.get(name) or (CASES[name], None)
    options = {"plan": jem.Plan(lattice=(128, 32), rows=2048)} if name == "rows-2048" else {}
    model, points, horizon = make()
    run, counter = mapper(model, points, horizon, **options), Counter(last)
    with (
        mock.patch.object(jax.lax, "while_loop", counter.named(jax.lax.while_loop, 1)),
        mock.patch.object(jax.lax, "fori_loop", counter.named(jax.lax.fori_loop, 2)),
        mock.patch.object(devices, "platform", counter.platform),
        mock.patch.object(devices, "is_hopper", lambda: counter.platform() == "gpu"),
        mock.patch.object(devices, "budget", lambda: int(0.75 * compiled.MEMORY) // 4),
        mock.patch.object(batching.Batch, "call", lambda *xs, **more: counter(*xs, **more)),
        mock.patch.object(
            kernels.Kernel, "compile", lambda x, *xs: compiled.for_h100(x._jitted, xs)
        ),
    ):
        memory = f"{{:.1f}} GiB of a budget of {devices.budget() / 2**30:.1f}"
        try:
            total = run().value.size
        except Sized:
            most = max(counter.lanes.values())
            return print(f"{name}: {most:,} lanes, {memory.format(counter.memory / 2**30)}")
    launches, traffic, waits = counter.totals
    print(
        f"{name}: {total:,} states; lanes for each {max(counter.lanes.values()) / total:.2f}; "
        f"{launches:,.0f} kernels, {waits:,.0f} waits; {traffic / total / 1e6:.2f} MB a state; "
        f"{memory.format(counter.memory / 2**30)}"
    )


def warm(function, repeats=3):
    jax.block_until_ready(function())
    return statistics.median(timed(function)[1] for _ in range(repeats))


def baseline_rate(model, states, horizon):
    """The published algorithm, credited with scaling perfectly over all devices."""
    table = jnp.asarray(model.to_dense(), float) if model.tabular else None

    def one(table, state):
        if table is None:
            outcomes = maps.outcomes(model, state, horizon)
            return monte_carlo.solve(outcomes, jax.random.key(0), 1.0).value
        rows = table[state]
        for _ in range(horizon - 1):
            rows = jnp.tensordot(rows, table, 1, precision="highest").reshape(-1, len(table))
        channel, start = discrete.Table.of(rows), jnp.ones(len(rows))
        return solver.blahut_arimoto(channel, start, gap=1e-7, accelerate=False).lower

    @functools.partial(jax.jit, static_argnums=0)
    def in_groups(size, table, states):
        return jax.lax.map(functools.partial(one, table), states, batch_size=size)

    sizes = (len(states) // 4, len(states)) if devices.in_lockstep() else (None,)
    seconds = min(warm(functools.partial(in_groups, size, table, states), 2) for size in sizes)
    return len(states) / seconds * jax.device_count()


def times(name):
    model, points, horizon = CASES[name]()
    result, cold = timed(run := mapper(model, points, horizon))
    rate = (total := result.value.size) / warm(run, 5)
    print(f"{name}: first call {cold:.1f} s, then {rate:,.0f} states a second; {result.tally()}")
    if total < 128:
        return
    chosen = np.random.default_rng(0).choice(total, total if model.tabular else 128, replace=False)
    states = chosen if model.tabular else result.grid.states(result.grid.state_names(model), chosen)
    slow = baseline_rate(model, states, horizon)
    print(f"  {rate / slow:,.1f} times the baseline, at {slow:,.0f} states a second")
    if model is PENDULUM:
        with jax.default_device(jax.devices("cpu")[0]):
            errors = abs(result.value.ravel()[chosen] - maps.exact(model, states, 3))
        within = np.sum(errors <= result.error.ravel()[chosen])
        print(f"  against float64: at worst {errors.max():.5f}, and {within} of 128 within .error")


def reward(count=2**14):
    """An intrinsic reward, under the user's own jit."""
    states = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, (count, 2)) * [np.pi, 10])
    run = functools.partial(jax.jit(jax.vmap(lambda x: jem.empowerment(PENDULUM, x).value)), states)
    cold = timed(run)[1]
    print(f"reward: first call {cold:.1f} s, then {count / warm(run, 5):,.0f} states a second")


if __name__ == "__main__":
    warnings.simplefilter("ignore", jem.AccuracyWarning)
    print("Counts for an H100, not times" if COUNTS else f"{jax.device_count()} x {machine()}")
    for name in [x for x in sys.argv[1:] if x != "--counts"] or [
        *CASES,
        *(LARGE if COUNTS else ["reward"]),
    ]:
        reward() if name == "reward" else (counts if COUNTS else times)(name)
