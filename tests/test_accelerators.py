"""The branches that accelerators take, run on the CPU; and joining a cluster, with mocks."""

import math
import socket
from unittest import mock

import jax
import numpy as np
import pytest
import reference

import jempower as jem
from jempower.cli import cluster
from jempower.runtime import batching, devices, kernels, lanes

PENDULUM = jem.systems.pendulum()
WALK = jem.Simulator(lambda x, u: x + u * (1 + x**2), [-1.0, 0.2, 1.0], sensor_std=0.5)


@pytest.fixture
def widths(monkeypatch):
    """As on a GPU. It lists the members and the lanes of each call."""
    monkeypatch.setattr(devices, "platform", lambda: "cpu" if jax.default_device.value else "gpu")
    monkeypatch.setattr(devices, "is_hopper", lambda: False)
    seen, run = [], lanes.Fitted.run

    def recorded(self):
        found = run(self)
        seen.append((self._sizes[0], self.lanes))
        return found

    monkeypatch.setattr(lanes.Fitted, "run", recorded)
    return seen


def exact(model, state, horizon, variance=0.0):
    ends = np.array([state], float)
    with jax.enable_x64():
        for _ in range(horizon):
            pairs = ends.repeat(model.num_actions, 0), np.tile(model.actions, len(ends))
            ends = np.array(jax.vmap(model.step)(*pairs))
    noise = np.eye(len(state)) * (model.sensor_std**2 + variance)
    return reference.gaussian_capacity(ends, noise, model.periods)


def test_a_map_in_lockstep_runs_few_spare_lanes(widths):
    states = np.random.default_rng(0).uniform(-1, 1, (150, 2)) * [math.pi, 10]
    result = jem.empowerment_map(PENDULUM, states, 2)
    expected = [exact(PENDULUM, x, 2) for x in states[:12]]
    assert (abs(result.value[:12] - expected) <= result.error[:12]).all()
    assert all(-members % width <= 0.25 * max(members, 16) for members, width in widths)


def test_other_integrators_and_tables_in_lockstep(widths):
    for plan in jem.Plan(points=4096), jem.Plan(common=1024):
        found = jem.empowerment_map(WALK, [[0.0], [0.3]], 1, plan=plan, tol=0.01)
        assert found.value == pytest.approx([exact(WALK, [x], 1) for x in (0, 0.3)], abs=0.01)
    noisy = jem.empowerment_map(WALK.replace(process_std=0.4), [[0.0], [0.3]], 1)
    assert noisy.value[1] == pytest.approx(exact(WALK, [0.3], 1, 0.16), abs=0.01)
    cliff = jem.Simulator(
        lambda x, u: x + u,
        [-0.1, 0, 0.1],
        sensor_std=0.05,
        process_std=0.1,
        terminal=lambda x: x[0] > 1,
    )
    assert jem.empowerment_map(cliff, [[0.81]] * 2, 2).value == pytest.approx(0.472, abs=0.012)
    table = np.random.default_rng(0).dirichlet(np.ones(6) / 3, (6, 3))
    found = jem.empowerment_map(jem.TabularMDP(table), horizon=1).value
    assert found == pytest.approx([reference.capacity(rows)[0] for rows in table], abs=2e-5)
    assert max(width for _, width in widths) > 1


def test_traced_calls_and_episodes_in_lockstep(widths):
    starts = np.array([[0.0], [0.3], [-0.5]])
    found = jax.jit(jax.vmap(lambda x: jem.empowerment(WALK, x, 1).value))(starts)
    assert np.array(found) == pytest.approx([exact(WALK, x, 1) for x in starts], abs=1e-3)
    episode = jem.control.run(WALK, jem.control.greedy(WALK, 1), 0.1 * starts, 1)
    best = [max(exact(WALK, WALK.step(x, u), 1) for u in WALK.actions) for x in 0.1 * starts]
    assert episode.scores[:, 0] == pytest.approx(best, abs=0.03)


def _outer(_, x, warm):
    return jax.numpy.sort(jax.numpy.outer(x, x).ravel())[-1], None


def test_lanes_fit_the_budget_and_shrink_when_memory_runs_out(widths, monkeypatch):
    members = np.random.default_rng(0).random((64, 256), np.float32)
    batch, expected = batching.Batch.of(members, 64), members.max(1) ** 2
    monkeypatch.setattr(devices, "budget", lambda: 2**23)
    call = batch.call(_outer, None, np.arange(64))[0]
    assert call.compile().memory_analysis().temp_size_in_bytes <= 2**23
    assert 1 < (fitted := call.lanes) < 64
    run, failures = kernels.Call.run, [jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no memory")]

    def fail_once(self):
        if failures:
            raise failures.pop()
        return run(self)

    monkeypatch.setattr(kernels.Call, "run", fail_once)
    assert batch.run(_outer, None, np.arange(64)) == pytest.approx(expected)
    assert widths[-1][1] < fitted


@pytest.mark.parametrize("total", [3, 10**4, 123_457, 10**6])
def test_widths_waste_little(total):
    places = lanes.places_for(-(-total // -(-total // lanes.MOST_PLACES)), lanes.MOST_PLACES)
    for members in {min(total, places), places // 3 + 1}:
        assert -members % lanes.width(members, places, lanes.MOST_LANES) <= 0.25 * members


def test_float64_work_leaves_a_tpu(monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: "tpu")
    for needs, moved in ({}, False), ({"float64": True}, True), ({"scalar": True}, True):
        with devices.suited_to(**needs):
            assert (jax.default_device.value is not None) == moved


@pytest.fixture
def join(monkeypatch):
    """Joins as one of the processes on these hosts. Gives JAX's options and the GPUs kept."""
    from jax._src.distributed import global_state

    def run(hosts, me, variables, *options, gpus=4, resolves="10.0.0.1"):
        client, settings = mock.Mock(), {}
        client.blocking_key_value_get = lambda key, _: f"{hosts[int(key.split('/')[-1])]} None"
        monkeypatch.setattr(cluster.os, "environ", variables)
        monkeypatch.setattr(cluster, "_gpu_count", lambda: gpus)
        monkeypatch.setattr(socket, "gethostname", lambda: hosts[me])
        monkeypatch.setattr(socket, "gethostbyname", lambda _: resolves)
        with (
            mock.patch.object(global_state, "client", client),
            mock.patch.object(jax.config, "update", settings.__setitem__),
            mock.patch.object(jax.distributed, "initialize") as initialize,
        ):
            cluster.join(*options)
        assert initialize.call_args.args[1:] == (len(hosts), me)
        return initialize.call_args.kwargs, settings["jax_cuda_visible_devices"]

    return run


@pytest.mark.parametrize(("size", "rank"), cluster.LAUNCHERS.items())
@pytest.mark.parametrize(("hosts", "gpus"), [("ab", "0,1,2,3"), ("aabb", "1,3"), ("aaaaa", "1")])
def test_launched_processes_share_out_their_host_s_gpus(join, size, rank, hosts, gpus):
    options, kept = join(hosts, 1, {size: str(len(hosts)), rank: "1"}, "a:1234", None, None)
    assert (options["cluster_detection_method"], kept) == ("deactivate", gpus)


def test_srun_alone_and_by_hand(join):
    assert join("ab", 0, {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}, *[None] * 3) == (
        {},
        "0,1,2,3",
    )
    assert join("abab", 2, {}, "a:1234", 4, 2)[1] == "1,3"


@pytest.mark.parametrize(
    ("host", "resolves", "only_there"),
    [("a", "10.0.0.1", True), ("a", "127.0.1.1", False), ("localhost", "127.0.0.1", True)],
)
def test_the_coordinator_listens_where_others_can_reach_it(join, host, resolves, only_there):
    options = join("ab", 0, {}, f"{host}:1234", 2, 0, resolves=resolves)[0]
    assert ("coordinator_bind_address" in options) == only_there


@pytest.fixture
def in_blocks(monkeypatch):
    """The kernel for Hopper GPUs: on one, or else in Pallas's interpreter."""
    from jax.experimental.pallas import mosaic_gpu

    if devices.is_hopper():
        yield
        return
    choose = jax.lax.platform_dependent
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    monkeypatch.setattr(devices, "is_hopper", lambda: True)
    monkeypatch.setattr(
        jax.lax,
        "platform_dependent",
        lambda *xs, cuda=None, **more: cuda(*xs) if cuda else choose(*xs, **more),
    )
    with mosaic_gpu.force_gpu_interpret_mode():
        yield


def test_each_block_takes_the_points_that_its_state_needs(in_blocks):
    """Their outcomes spread by different amounts, and one state diverges."""
    model = jem.Simulator(
        lambda x, u: x + jax.numpy.array([u + x[1], u**2 * x[1] / 2]),
        [-1.0, 0.3, 1.1],
        sensor_std=[0.3, 0.1],
        periods=(2 * math.pi, None),
    )
    states = np.array([[0, 0.5], [0, 0.51], [0, 1e30], [1, 0.01], [2, 1.5]])
    with pytest.warns(jem.AccuracyWarning, match="1 of 5 states have no value"):
        found = jem.empowerment_map(model, states, 3)
    for k in 0, 1, 3, 4:
        assert abs(found.value[k] - exact(model, states[k], 3)) <= found.error[k] <= 1e-3


def test_a_block_takes_a_line_of_any_length(in_blocks):
    found = jem.empowerment(WALK, [0.3], 2, plan=jem.Plan(lattice=(21,)))
    assert abs(found.value - exact(WALK, [0.3], 2)) <= found.error <= 1e-3
