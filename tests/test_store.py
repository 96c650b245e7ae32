"""Maps that are written as they go, and go on where they stopped."""

import errno
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
import zarr
from many_maps import drifter

import jempower as jem
from jempower.maps.store import Store
from jempower.runtime.devices import thread_count

HERE = Path(__file__).parent
LINE = jem.Grid(x=(-3, 3, 40_000))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def solved(monkeypatch):
    """A list that gains the number of states in each tile that is computed."""
    counts, write = [], Store.write

    def counting(self, tile, found):
        counts.append(len(found.value))
        write(self, tile, found)

    monkeypatch.setattr(Store, "write", counting)
    return counts


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "unbroken.zarr"
    jem.empowerment_map(drifter(), LINE, 1, out=path)
    return path


@pytest.fixture
def run(unbroken, tmp_path):
    return Path(shutil.copytree(unbroken, tmp_path / "run.zarr"))


def resume(path, unbroken):
    result = jem.empowerment_map(drifter(), LINE, 1, out=path)
    for found in result, jem.load_map(path):
        jax.tree.map(np.testing.assert_array_equal, found, jem.load_map(unbroken))


def test_a_store_holds_the_map_and_xarray_opens_it(unbroken):
    expected, data = jem.empowerment_map(drifter(), LINE, 1), xr.open_zarr(unbroken)
    assert (data.complete, data.format_version, data.value.units) == (1, 1, "nats")
    assert (data.x.values == LINE.axes["x"]).all()
    assert (abs(data.value - expected.value) <= np.maximum(data.error, expected.error)).all()
    assert (data.status == 0).all()


def test_a_finished_store_costs_nothing_and_is_not_touched(run, unbroken, solved):
    before = contents(run)
    resume(run, unbroken)
    assert not solved
    assert contents(run) == before


def test_a_killed_run_resumes(unbroken, tmp_path, solved):
    program = """
import os, signal, sys, zarr, jempower as jem
from many_maps import drifter
write, left = zarr.Array.__setitem__, iter(range(41))
def dying(array, *arguments):
    if next(left, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
    write(array, *arguments)
zarr.Array.__setitem__ = dying
jem.empowerment_map(drifter(), jem.Grid(x=(-3, 3, 40_000)), 1, out=sys.argv[1])
"""
    path = tmp_path / "run.zarr"
    killed = subprocess.run([sys.executable, "-c", program, path], cwd=HERE)
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(ValueError, match=r"unfinished, with [\d,]+ of 40,000 states to go"):
        jem.load_map(path)
    data = xr.open_zarr(path)
    missing = int((data.status == -1).sum())
    assert data.complete == 0
    assert 0 < missing < 40_000
    assert data.value.isnull().any()
    resume(path, unbroken)
    assert sum(solved) == missing


def test_a_write_error_keeps_what_is_finished(unbroken, tmp_path, monkeypatch, solved):
    write, left, path = zarr.Array.__setitem__, iter(range(31)), tmp_path / "run.zarr"

    def filling_up(array, *arguments):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(array, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(zarr.Array, "__setitem__", filling_up)
        with pytest.raises(OSError, match=r"No space left on device.*is kept"):
            jem.empowerment_map(drifter(), LINE, 1, out=path)
    resume(path, unbroken)
    assert sum(solved) - LINE.size <= thread_count() * max(solved)


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(bytes(40))])
def test_a_lost_or_torn_tile_is_noticed_and_redone(harm, run, unbroken, solved):
    harm(run / "value" / "c.1")
    with pytest.raises(ValueError, match="repeat the run"):
        jem.load_map(run)
    resume(run, unbroken)
    assert len(solved) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": drifter(params=0.6)}, "its params is"),
        ({"model": drifter(sensor_std=0.9)}, "its sensor_std is 1.0, not 0.9"),
        ({"model": drifter(step=lambda x, u, k: x + k * u * (2.001 + jnp.sin(x)))}, "constants"),
        ({"states": jem.Grid(x=(-3, 3.1, 40_000))}, "grid or states differ"),
        ({"model": drifter(periods=[9.0])}, "its periods"),
        ({"horizon": 2}, "its horizon is 1, not 2"),
        ({"tol": 0.01}, "its tol is"),
        ({"power": 1.0}, "its power is None"),
    ],
)
def test_another_map_is_refused_and_changes_nothing(changes, cause, run):
    before = contents(run)
    with pytest.raises(ValueError, match=f"holds another map: .*{cause}"):
        jem.empowerment_map(**{"model": drifter(), "states": LINE, "horizon": 1} | changes, out=run)
    assert contents(run) == before


def large_table(constant):
    table = np.where(np.arange(5000) == 2500, constant, 1.0)
    return lambda x, u: x + jax.jit(lambda u: u * jnp.asarray(table)[2500])(u)


def callback(constant):
    def step(x, u):
        return jax.pure_callback(lambda x, u: x + constant * u, x, x, u, vmap_method="sequential")

    return step


@pytest.mark.parametrize("make", [large_table, callback])
def test_hidden_constants_count(make, tmp_path):
    def run(constant):
        model = jem.Simulator(make(constant), [-1.0, 1.0], sensor_std=1.0)
        return jem.empowerment_map(model, [[0.0]], 1, out=tmp_path / "run.zarr").value

    assert run(1.0) == run(1.0)
    with pytest.raises(ValueError, match="constants or data differ"):
        run(1.001)


def test_a_changed_global_reaches_only_a_new_model_and_its_store(tmp_path):
    gain, out = [1.0], tmp_path / "a::b.zarr"

    def step(x, u):
        return x + gain[0] * u

    old = jem.Simulator(step, [-1.0, 1.0], sensor_std=1.0)
    first = jem.empowerment_map(old, [0.0], 1, out=out).value
    gain[0] = 0.1
    assert jem.empowerment_map(old, [0.0], 1, out=out).value == first
    with pytest.raises(ValueError, match="constants or data differ"):
        jem.empowerment_map(old.replace(step=step), [0.0], 1, out=out)


def test_other_folders_and_files_are_left_alone(tmp_path):
    (tmp_path / "mine.zarr").mkdir()
    (tmp_path / "mine.zarr" / "notes.txt").write_text("keep")
    (tmp_path / "file.zarr").write_text("keep")
    before = contents(tmp_path)
    for name in "mine.zarr", "file.zarr", "map.nc":
        with pytest.raises(ValueError, match=r"not a jempower map|must end in \.zarr"):
            jem.empowerment_map(drifter(), LINE, 1, out=tmp_path / name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("shape", [(), (0,), (3, 2)])
def test_any_batch_shape_is_stored(shape, tmp_path):
    states = np.random.default_rng(0).uniform(size=(*shape, 1))
    jem.empowerment_map(drifter(), states, 1, out=tmp_path / "run.zarr")
    found = jem.load_map(tmp_path / "run.zarr")
    assert (found.states == states).all()
    assert found.value == pytest.approx(jem.empowerment_map(drifter(), states, 1).value, abs=1e-3)


def test_a_table_keeps_its_layout_and_knows_its_chances(tmp_path):
    def run(slip):
        world = jem.systems.grid_world("..#\n...", slip=slip)
        return jem.empowerment_map(world, horizon=1, out=tmp_path / "run.zarr")

    result, loaded = run(0.1), jem.load_map(tmp_path / "run.zarr")
    assert (loaded.value == result.value).all()
    assert loaded.layout.drawing == result.layout.drawing
    with pytest.raises(ValueError, match="another map"):
        run(0.2)


def test_format_version_1_opens():
    result = jem.load_map(HERE / "data" / "pendulum-format-1.zarr")
    assert result.grid.axes["speed"].tolist() == [-10, 0, 10]
    assert result.value[1, 1] == pytest.approx(3.67466, abs=1e-3)
    assert result.converged.all()


def test_an_unfinished_store_of_the_last_release_goes_on_unless_its_values_differ(tmp_path):
    path, grid = tmp_path / "run.zarr", jem.Grid(x=(-3, 3, 600))
    shutil.copytree(HERE / "data" / "unfinished-0.2.0.zarr", path)
    other = drifter(step=lambda x, u, k: x + k * u * (2 + jnp.cos(x)))
    with pytest.raises(ValueError, match=r"another map: state \d+ has"):
        jem.empowerment_map(other, grid, 1, out=path)
    before = xr.load_dataset(path, engine="zarr").value.values
    result, kept = jem.empowerment_map(drifter(), grid, 1, out=path), np.isfinite(before)
    assert 0 < kept.sum() < 600
    assert (result.value[kept] == before[kept]).all()
    assert result.value == pytest.approx(jem.empowerment_map(drifter(), grid, 1).value, abs=1e-3)


def test_two_runs_that_create_one_store(tmp_path, monkeypatch):
    path, flush = tmp_path / "run.zarr", jem.storage.flush

    def overtaken(file):
        (path / "value").mkdir(parents=True, exist_ok=True)
        flush(file)

    monkeypatch.setattr(jem.storage, "flush", overtaken)
    with pytest.raises(FileExistsError, match=r"another run has just created .*run\.zarr"):
        jem.empowerment_map(drifter(), LINE, 1, out=path)
