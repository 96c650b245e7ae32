import math
import re
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import jempower as jem
from jempower.runtime import devices, workers

TURN = 2 * math.pi
DATA = Path(__file__).parent / "data"


def push(state, action, gain):
    """Actions move the last dimension, by an amount that depends on the others."""
    return state.at[2].add(gain * action * (2 + jnp.sin(state[0]) + state[1]))


def pusher(**changes):
    model = jem.Simulator(
        push,
        [-1.0, 0.0, 1.0],
        params=0.5,
        sensor=last,
        sensor_std=1.0,
        periods=(TURN, None, None),
        names=("phase", "boost", "x"),
        units=("rad", "$a$", "m"),
        region=(None, (0, 1), 0),
        name=r"cost in $\x$",
    )
    return model.replace(**changes)


def last(state):
    return state[2]


@pytest.fixture(scope="module")
def small_map():
    return jem.empowerment_map(pusher(), jem.Grid.of(pusher(), (9, 4)), 1, distributions=True)


def test_grid_axes_match_the_state_by_name(small_map):
    grid = jem.Grid(x=0, boost=(0, 1, 4), phase=(-math.pi, math.pi, 9))
    assert jem.empowerment_map(pusher(), grid, 1).value == pytest.approx(
        small_map.value.T, abs=1e-3
    )
    one = jem.empowerment(pusher(), [-math.pi / 2, 1 / 3, 0], 1)
    assert small_map.value[2, 1] == pytest.approx(one.value, abs=1e-3)
    assert small_map.distribution[2, 1] == pytest.approx(one.distribution, abs=0.01)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (1500,)])
def test_any_batch_shape(shape):
    states = np.random.default_rng(0).uniform(size=(*shape, 3))
    result = jem.empowerment_map(pusher(), states, 1)
    assert result.value.shape == result.error.shape == result.converged.shape == shape
    alone = [jem.empowerment(pusher(), state, 1).value for state in states.reshape(-1, 3)[::100]]
    assert result.value.ravel()[::100] == pytest.approx(alone, abs=1e-3)


def test_values_do_not_depend_on_the_number_of_cores(monkeypatch):
    maps = []
    for threads in 1, 7:
        monkeypatch.setattr(devices, "cores", lambda threads=threads: threads)
        maps.append(jem.empowerment_map(pusher(), jem.Grid.of(pusher(), 45), 1).value)
    assert (maps[0] == maps[1]).all()


def test_new_numbers_compile_nothing(compilations):
    states = np.random.default_rng(0).uniform(size=(3000, 3))
    jem.empowerment_map(pusher(), states, 1)
    jem.empowerment_map(pusher(), states, 1, tol=0.01)
    compilations.clear()
    jem.empowerment_map(pusher(params=0.49, sensor_std=1.01), states[:17], 1, tol=2e-3)
    assert not compilations
    jax.jit(lambda x: x + 1)(1)
    assert compilations


def test_settings_reach_the_worker_threads():
    seen = []

    def work(*_):
        settings = jax.enable_x64, jax.debug_nans, jax.default_matmul_precision
        seen.append((threading.get_ident(), *(setting.value for setting in settings)))

    with jax.enable_x64(), jax.debug_nans(), jax.default_matmul_precision("float32"):
        workers.run_chunks(work, 8, 1)
    assert threading.get_ident() not in {x[0] for x in seen}
    assert {x[1:] for x in seen} == {(True, True, "float32")}
    with jax.enable_x64():
        result = jem.empowerment_map(pusher(), [[0, 0, 1e9], [0, 0, 0]] * 100, 1, tol=1e-6)
    assert result.value.dtype == np.float64
    assert np.ptp(result.value) <= 1e-6


def test_bad_states_are_counted_in_one_warning():
    model = jem.Simulator(lambda s, a: jnp.sqrt(s) + a, [0.0, 1.0], sensor_std=1)
    with pytest.warns(jem.AccuracyWarning, match="2 of 5 states have no value") as caught:
        result = jem.empowerment_map(model, jem.Grid(x=(-2, 2, 5)), 1)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert result.converged.tolist() == [False, False, True, True, True]
    assert np.isnan(result.interpolate([[-0.5], [0.0]])).tolist() == [True, False]
    assert "2 states not converged" in result.plot().get_title()


def test_a_map_at_the_ceiling_says_so():
    with pytest.warns(jem.AccuracyWarning, match="ceiling.*raise sensor_std"):
        result = jem.empowerment_map(pusher(sensor_std=0.05), np.zeros((3, 3)), 1)
    assert result.value == pytest.approx(math.log(3), abs=1e-3)


def test_progress_bar(capsys):
    jem.empowerment_map(pusher(), np.zeros((30, 3)), 1, progress=True)
    assert "30/30" in capsys.readouterr().err


def test_interpolation_under_jit(small_map):
    values = small_map.value
    lookup = jax.jit(lambda result, points: result.interpolate(points))
    points = [[0, 1], [math.pi / 8, 1 / 6], [math.pi / 8 - 3 * TURN, 1 / 6], [math.pi, 0], [0, 1.1]]
    middle = values[4:6, :2].mean()
    expected = [values[4, 3], middle, middle, values[8, 0], np.nan]
    assert lookup(small_map, np.array(points)) == pytest.approx(expected, abs=1e-5, nan_ok=True)
    assert small_map.interpolate([0, 7], outside="nearest") == pytest.approx(values[4, 3])
    slope = jax.grad(small_map.interpolate)(jnp.array([0, 0.5]))[1]
    assert slope == pytest.approx(3 * (values[4, 2] - values[4, 1]), abs=1e-5)


def test_interpolation_spans_the_seam_of_a_whole_turn_only():
    whole = jem.empowerment_map(pusher(), jem.Grid(phase=np.arange(4) * TURN / 4, boost=0, x=0), 1)
    seam = whole.interpolate([[-TURN / 8], [7 * TURN / 8 - 1e-4]])
    assert seam == pytest.approx([whole.value[[0, 3]].mean()] * 2, abs=1e-4)
    part = jem.empowerment_map(pusher(), jem.Grid(phase=(0, 1, 3), boost=0, x=0), 1)
    assert part.interpolate([[2], [TURN + 0.5]]) == pytest.approx(
        [np.nan, part.value[1]], abs=1e-5, nan_ok=True
    )


def test_xarray_has_labels(small_map):
    data = small_map.to_xarray()
    assert data.value.dims == ("phase", "boost")
    assert (data.phase.units, data.value.units, float(data.x)) == ("rad", "nats", 0)
    assert data.value.sel(phase=0, boost=1) == small_map.value[4, 3]


def test_files_keep_everything(small_map, tmp_path):
    on_states = jem.empowerment_map(pusher(), np.zeros((2, 3)), 1)
    for result in small_map, on_states:
        result.save(tmp_path / "map.nc")
        loaded = jem.load_map(tmp_path / "map.nc")
        assert jax.tree.structure(loaded) == jax.tree.structure(result)
        jax.tree.map(np.testing.assert_array_equal, loaded, result)
    assert xr.load_dataset(tmp_path / "map.nc").attrs["format_version"] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["map.nc"]


def test_format_version_1_opens():
    result = jem.load_map(DATA / "pendulum-format-1.nc")
    assert result.grid.axes["speed"].tolist() == [-10, 0, 10]
    assert result.value[1, 1] == pytest.approx(3.67466, abs=1e-3)
    assert result.converged.all()
    assert result.settings["params"]["gravity"] == 9.81


def test_a_failed_write_leaves_the_old_file(small_map, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "map.nc").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"cannot write .*map.nc: No space"):
        small_map.save(tmp_path / "map.nc")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_foreign_files_are_refused(small_map, tmp_path):
    path = tmp_path / "other.nc"
    path.write_text("not NetCDF")
    with pytest.raises(ValueError, match="not a jempower map"):
        jem.load_map(path)
    small_map.to_xarray().assign_attrs(format_version=99).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        jem.load_map(path)


def test_a_damaged_file_is_named(small_map, tmp_path):
    small_map.save(path := tmp_path / "map.nc")
    whole, refused = path.read_bytes(), 0
    for start in [x.start() + 6 for x in re.finditer(b"OHDR", whole)]:  # HDF5's object headers
        path.write_bytes(whole[:start] + bytes(40) + whole[start + 40 :])
        try:
            jem.load_map(path)
        except ValueError as error:
            refused += "map.nc" in str(error)
    assert refused > 3
    small_map.to_xarray().drop_vars("phase").assign_attrs(grid='["no"]').to_netcdf(path)
    with pytest.raises(ValueError, match=r"map\.nc is damaged"):
        jem.load_map(path)


def test_plot_has_units_and_keeps_text_as_text(small_map):
    figure, ax = plt.subplots()
    assert small_map.plot(ax, bits=True) is ax
    figure.canvas.draw()  # The title is no valid formula.
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("phase (rad)", "boost ($a$)")
    assert figure.axes[1].get_ylabel() == "1-step empowerment (bits)"
    assert np.asarray(ax.collections[0].get_array()) == pytest.approx(
        small_map.value.T / math.log(2)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jem.Grid(x=(0, 1)), r"\(low, high, count\)"),
        (lambda: jem.Grid(x=(1, 0, 5)), "increase"),
        (lambda: jem.Grid(x=(0, 1, 2.5)), "integer"),
        (lambda: jem.Grid(x=[0, np.nan]), "finite"),
        (
            lambda: jem.empowerment_map(jem.systems.pendulum(), jem.Grid(angle=0, speed=0)),
            "at least one axis",
        ),
        (lambda: jem.Grid(uncertainty=(0, 1, 2)), "needs a name"),
        (lambda: pusher(names=("x", "y", "x")), "names must all differ"),
        (lambda: jem.Grid(value=(0, 1, 2)), "needs a name"),
        (lambda: jem.Grid(x=(0, 1, 10**6), y=(0, 1, 10**6)), "1,000,000,000,000 states"),
        (lambda: jem.Grid.of(pusher(), y=0), "no dimension 'y'; it has phase, boost, x"),
        (lambda: jem.Grid.of(pusher(region=None)), "no range is known for boost, x"),
        (lambda: jem.empowerment_map(pusher(), jem.Grid(x=(0, 1, 2))), "lacks phase, boost"),
        (lambda: jem.empowerment_map(pusher(), np.zeros((3, 5))), r"length 3, got shape \(3, 5\)"),
        (lambda: jem.empowerment_map(pusher(), [[0, 0, 0], [0, np.nan, 0]]), r"states\[1, 1\]"),
        (lambda: jax.jit(lambda s: jem.empowerment_map(pusher(), s))(np.zeros(3)), "jax.vmap"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_importing_starts_no_backend_and_changes_no_setting():
    program = """
import sys, jempower.cli
assert "jax" not in sys.modules
import jax, jempower
before = dict(jax.config.values)
for name in set(jempower.__all__) - {"plot", "load_map"}:
    getattr(jempower, name)
assert all(jax.config.values[key] == value for key, value in before.items())
assert not {"matplotlib", "xarray", "pandas"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
"""
    subprocess.run([sys.executable, "-c", program], check=True)
