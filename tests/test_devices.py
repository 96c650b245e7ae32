"""Maps on several devices, and in several real processes on the loopback interface."""

import ipaddress
import os
import shutil
import socket
import subprocess
import sys

import many_maps
import numpy as np
import pytest

import jempower as jem
from jempower.maps.tiles import Tiles
from jempower.runtime import batching


def host_name_is_loopback():
    try:
        return ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:
        return False


# JAX's CPU processes talk through the address of the host's name, and offer no other choice.
on_loopback = pytest.mark.skipif(not host_name_is_loopback(), reason="it would open a public port")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def together(lines, folder, environments=({}, {})):
    """Run the commands at once, and give each one's exit code and outputs."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": folder}
    running = [
        subprocess.Popen(
            [sys.executable, *map(str, line)],
            env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
            **options,
        )
        for line, environment in zip(lines, environments, strict=False)
    ]
    try:
        outputs = [process.communicate(timeout=400) for process in running]
    finally:
        for process in running:
            process.kill()
    return [(process.returncode, *texts) for process, texts in zip(running, outputs, strict=True)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("alone"), np.random.default_rng(0)
    states, actions = rng.uniform(-2, 2, (60, 1)), rng.integers(-1, 2, 60).astype(float)
    after = np.array(many_maps.drift(states, actions[:, None], 0.5))
    jem.gp.fit(states, actions, after, sensor_std=1.0).save(folder / "model.nc")
    return folder / "model.nc", many_maps.make(folder, "run.zarr")


@pytest.mark.parametrize(
    ("devices", "processes"), [(3, 1), pytest.param(1, 2, marks=on_loopback)], ids=str
)
def test_devices_and_processes_agree_with_one_device(devices, processes, alone, tmp_path):
    shutil.copy(alone[0], tmp_path)
    port, line = free_port(), [many_maps.__file__, tmp_path, devices]
    lines = [[*line, 2, k, port] for k in range(2)] if processes > 1 else [line]
    for code, _, errors in together(lines, tmp_path):
        assert code == 0, errors
    for name, expected in alone[1].items():
        for process in range(processes):
            found = jem.load_map(tmp_path / f"{name} {process}.nc")
            assert found.converged.all(), name
            error = np.maximum(found.error, expected.error)
            assert (abs(found.value - expected.value) <= error).all(), name
            if expected.distribution is not None:
                assert found.distribution == pytest.approx(expected.distribution, abs=0.02)
    assert jem.load_map(tmp_path / "run.zarr").converged.all()


def test_devices_never_talk_inside_a_kernel(tmp_path):
    program = """
import re, jax
jax.config.update("jax_num_cpu_devices", 3)
import numpy as np
from jempower.runtime import batching
from jempower.channels import stacked
batch = batching.Batch.of(np.ones((6, 8, 8), np.float32), 2)
call = batch.call(stacked._solve_member, np.float32(1e-5), np.arange(6))[0]
assert len(call.run().value.sharding.device_set) == 3
text = call.compile().as_text()
assert "while" in text and not re.search("all-reduce|all-gather|all-to-all|collective", text)
"""
    ((code, _, errors),) = together([["-c", program]], tmp_path)
    assert code == 0, errors


@on_loopback
def test_the_command_joins_as_mpi_says_and_refuses_another_map(tmp_path):
    ranks = [{"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": str(k)} for k in range(2)]

    def run(*horizons):
        line = f"-m jempower map chain --out run.zarr --coordinator 127.0.0.1:{free_port()}"
        return together([[*line.split(), "--horizon", n] for n in horizons], tmp_path, ranks)

    for code, _, errors in run(1, 2):
        assert code == 1
        assert "another map, which differs in horizon" in errors
    assert not list(tmp_path.iterdir())
    first, second = run(1, 1)
    assert (first[0], second[0]) == (0, 0), first[2] + second[2]
    assert "wrote run.zarr and run.png" in first[1]
    assert "wrote" not in second[1]
    expected = jem.empowerment_map(jem.systems.chain(), horizon=1)
    assert jem.load_map(tmp_path / "run.zarr").value == pytest.approx(expected.value, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--processes 2", "need --coordinator, --processes and --process-id"),
        ("--processes 2 --process-id 2", "from 0 to 1"),
        ("--processes 2 --process-id 0 --coordinator here", "HOST:PORT"),
    ],
)
def test_bad_cluster_options(options, message, command):
    code, _, errors = command(f"map chain {options}")
    assert code == 1
    assert message in errors


@pytest.mark.parametrize("count", [1, 31, 100, 192])
def test_dealing_keeps_every_member_and_shares_them_out(count, monkeypatch):
    monkeypatch.setattr(batching.devices, "devices", lambda: [None] * 3)
    monkeypatch.setattr(batching, "Mesh", lambda *_: None)
    batch = batching.Batch.of(np.arange(count), 64)
    assert batch.arrays[batch.places].tolist() == list(range(count))
    assert np.ptp(np.bincount(batch.places // 64, minlength=3)) <= batching.BLOCK


@pytest.mark.parametrize("shape", [(), (7,), (5, 3), (2, 9, 4), (3, 100)])
@pytest.mark.parametrize("most", [1, 10, 1000])
def test_tiles_are_boxes_and_stretches_that_cover_once(shape, most):
    numbers, tiles = np.arange(np.prod(shape, dtype=int)).reshape(shape), Tiles.of(shape, most)
    boxes = [np.ravel(numbers[tiles.slices(tile)]).tolist() for tile in range(tiles.total)]
    assert boxes == [list(tiles.span(tile)) for tile in range(tiles.total)]
    assert np.concatenate(boxes).tolist() == list(range(numbers.size))
    assert max(map(len, boxes)) <= most


def test_steps_that_solve_linear_systems_do_not_hang(tmp_path):
    program = """
import jax.numpy as jnp, numpy as np, jempower as jem
def step(x, u):
    inertia = 3 * jnp.eye(8) + jnp.outer(jnp.sin(jnp.arange(8) * x[0]), jnp.ones(8)) / 9
    return x + jnp.linalg.solve(inertia, jnp.full(8, u))[:1]
model, line = jem.Simulator(step, np.linspace(-1, 1, 5), sensor_std=1.0), jem.Grid(x=(-1, 1, 9000))
assert jem.empowerment_map(model, line).converged.all()
assert jem.empowerment_map(model, line, power=1).converged.all()
"""
    ((code, _, errors),) = together([["-c", program]], tmp_path)
    assert code == 0, errors
