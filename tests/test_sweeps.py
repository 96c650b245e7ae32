import math

import jax
import numpy as np
import pytest
import xarray as xr
from many_maps import drifter

import jempower as jem

LINE = jem.Grid(x=(-3, 3, 5))


def test_a_sweep_is_each_model_s_own_map(tmp_path):
    sweep = {"params": (0.3, 0.5, 2), "sensor_std": [0.8, 1.0, 12.0]}  # The last wraps the turn.
    result = jem.empowerment_map(drifter(), LINE, 1, sweep=sweep)
    data = result.to_xarray()
    assert data.value.dims == ("params", "sensor_std", "x")
    for gain, std in (0.3, 0.8), (0.5, 1.0), (0.5, 12.0):
        own = jem.empowerment_map(drifter(params=gain, sensor_std=std), LINE, 1)
        assert data.value.sel(params=gain, sensor_std=std).values == pytest.approx(
            own.value, abs=1e-3
        )
    result.save(tmp_path / "sweep.nc")
    assert jem.load_map(tmp_path / "sweep.nc").to_xarray().identical(data)
    assert [ax.get_title() for ax in result.plot()] == ["params = 0.3", "params = 0.5"]


def test_a_sweep_compiles_once(compilations):
    jem.empowerment_map(drifter(), LINE, 1, sweep={"params": [0.4]})
    compilations.clear()
    jem.empowerment_map(drifter(), LINE, 1, sweep={"params": (0.3, 0.5, 40)})
    assert not compilations


def test_process_noise_from_zero_on_a_list_of_states():
    model = jem.Simulator(lambda x, u: x + u, [-1.0, 1.0], sensor_std=0.6)
    result = jem.empowerment_map(model, [[0.0], [5.0]], 1, sweep={"process_std": [0, 0.8]})
    assert result.to_xarray().value.dims == ("process_std", "batch_0")
    for row, variance in zip(result.value, [0.36, 1.0], strict=True):
        expected = jem.gaussian_mixture_capacity([[-1.0], [1.0]], [[variance]]).value
        assert row == pytest.approx([expected] * 2, abs=1e-3)


def test_continuous_actions_match_the_closed_form():
    gains = np.array([0.1, 1.0, 3.0])
    result = jem.empowerment_map(drifter(), [0.0], 1, power=1, sweep={"params": gains})
    assert result.value == pytest.approx(np.log1p((2 * gains) ** 2) / 2, abs=1e-5)


def test_the_acrobot_s_gains_follow_its_swept_mass():
    state, options = [math.pi - 0.01, 0.01, 0, 0], {"lower_link": True, "sensor_std": 0.2}
    result = jem.empowerment_map(jem.systems.acrobot(**options), state, 1, sweep={"mass2": [0.5]})
    light = jem.systems.acrobot(mass2=0.5, **options)
    assert result.value[0] == pytest.approx(jem.empowerment(light, state, 1).value, abs=2e-3)


def test_tiny_noise_on_an_angle_beside_wide_noise():
    model = jem.Simulator(lambda x, u: x + u, [0.0, 1.0], sensor_std=1.0, periods=(2 * math.pi,))
    result = jem.empowerment_map(model, jem.Grid(x=0), 1, sweep={"sensor_std": [1e-3, 1]})
    assert result.value[0] == pytest.approx(math.log(2), abs=1e-3)
    assert result.plot().get_xlabel() == "sensor_std"


def test_an_integer_stays_one_if_it_can():
    def step(x, u, params):
        return jax.lax.fori_loop(0, params["count"], lambda _, x: x + params["gain"] * u, x)

    model = jem.Simulator(step, [-1.0, 1.0], sensor_std=1.0, params={"count": 1, "gain": 1})
    value = jem.empowerment_map(model, [0.0], 1, sweep={"count": [1, 2], "gain": [0.5, 1]}).value
    assert value[0, 1] == pytest.approx(value[1, 0], abs=1e-3)
    assert value[0, 0] < value[0, 1] < value[1, 1]


def test_the_command_sweeps_into_a_store(command, tmp_path):
    (tmp_path / "mine.py").write_text("from many_maps import drifter")
    code, printed, _ = command(
        "map mine.py:drifter --axis x=-3:3:5 --horizon 1 --sweep noise=1,2 -o a.zarr"
    )
    assert code == 0
    assert "2 x 5 states" in printed
    assert xr.open_zarr("a.zarr").sensor_std.values.tolist() == [1, 2]
    assert (tmp_path / "a.png").is_file()


@pytest.mark.parametrize(
    ("model", "sweep", "message"),
    [
        (jem.systems.pendulum(), {"weight": [1, 2]}, "'weight' is not one number.*mass"),
        (drifter(), {"sensor_std": [0, 1]}, "sensor_std must be.*positive"),
        (jem.systems.pendulum(), {"mass": [-1, 1]}, "mass must be positive"),
        (drifter(), {"params": 1}, "list of values"),
        (drifter(), {"params": [2, 1]}, "increase"),
        (drifter(), ["params"], "must be a dict"),
        (jem.systems.chain(), {"slip": [0, 1]}, "for simulators"),
    ],
)
def test_bad_sweeps(model, sweep, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jem.empowerment_map(model, sweep=sweep)
