"""Logs with failures, limits, noise, delays and odd rows."""

import math
import warnings

import gym_logs
import jax
import numpy as np
import pytest
import reference
import reference_gp

import jempower as jem

THREE = [-1.0, 0.0, 1.0]
quietly = pytest.mark.filterwarnings("ignore::jempower.AccuracyWarning")


def anywhere(rng):
    return np.array([rng.uniform(-1.2, 0.5), rng.uniform(-0.04, 0.04)])


GYM = {
    "CartPole-v1": ("x,v,angle,spin", "0.05", {}, gym_logs.cartpole, [3, 3, 0.3, 4]),
    "Pendulum-v1": (
        "cos,sin,speed",
        "0.1 --angle heading=cos:sin --action-set=-2,0,2",
        {},
        gym_logs.pendulum,
        [math.pi, 10],
    ),
    "MountainCar-v0": ("x,v", "0.002,0.0005", {"start": anywhere}, gym_logs.car, [1.3, 0.08]),
}


@quietly
@pytest.mark.parametrize("name", GYM)
def test_gymnasium_logs_give_the_true_map(command, name, optimised):
    columns, noise, options, true, reach = GYM[name]
    gym_logs.record(name, columns.split(","), "log.csv", 3, **options)
    assert command(f"fit log.csv --state {columns} --action action --noise {noise}")[0] == 0
    model = jem.gp.load("log-model.nc")
    logged = model.transitions.states[::3]
    beyond = np.random.default_rng(0).uniform(-1, 1, (300, len(reach))) * reach
    found, truth = (jem.empowerment_map(x, np.vstack([logged, beyond])) for x in (model, true()))
    misses, thin = abs(found.value - truth.value), found.thin
    assert np.mean(misses[: len(logged)] < 0.1) >= 0.9
    assert np.mean(thin[: len(logged)]) < 0.1
    off = ~(misses[len(logged) :] <= 0.2)
    assert np.sum(off & thin[len(logged) :]) >= 0.95 * off.sum()


def test_a_series_whose_failed_states_are_not_logged(tmp_path):
    columns = ["x", "v", "angle", "spin"]
    gym_logs.record("CartPole-v1", columns, tmp_path / "log.csv", 0, series=True, rows=250)
    log = jem.gp.read_log(tmp_path / "log.csv", state=columns, action="action")
    assert np.isnan(log.next_states).any(1).tolist() == log.terminated.tolist()
    bounds = jem.gp.fit(log, sensor_std=0.05).failure.bounds
    assert bounds[:, 2] == pytest.approx([-0.209, 0.209], abs=0.01)
    assert np.isinf(bounds[:, [0, 1, 3]]).all()


def run(step, seed, count=600, hold=1, dims=1):
    """States and actions of x' = step(x, the actions so far, rng)."""
    rng = np.random.default_rng(seed)
    u, x = np.repeat(rng.choice(THREE, count // hold), hold), np.zeros((count + 1, dims))
    for k in range(count):
        x[k + 1] = step(x[k], np.append(np.zeros(2), u[: k + 1]), rng)
    return x, u


def cart(x, u):
    return np.array([[0.9, 0.1], [0, 0.8]]) @ x + np.array([0, 0.5]) * u


@pytest.mark.parametrize(("process", "measured"), [(0.2, 0), (0, 0.05), (0.2, 0.15)])
def test_the_kind_of_noise_is_found(process, measured):
    x, u = run(lambda x, u, rng: cart(x, u[-1]) + np.array([0, process * rng.normal()]), 4, dims=2)
    x += [0, measured] * np.random.default_rng(1).normal(size=x.shape)
    model = jem.gp.fit(x[:-1], u, x[1:], sensor_std=0.1)
    true = jem.Simulator(cart, THREE, sensor_std=0.1, process_std=[0, process])
    found, expected = (jem.empowerment(m, [0.0, 0.0]).value for m in (model, true))
    assert found == pytest.approx(expected, abs=0.15 if process and measured else 0.1)


def test_noise_that_matters_and_cannot_be_told_is_asked_for():
    x, u = run(lambda x, u, rng: 0.8 * x + u[-1] + 0.2 * rng.normal(), 0, 120)
    rows = np.random.default_rng(0).permutation(120)
    with pytest.raises(ValueError, match="noise='process' or noise='measurement'"):
        jem.gp.fit(x[rows], u[rows], x[rows + 1], sensor_std=0.1)
    assert jem.gp.fit(x[rows], u[rows], x[rows + 1], sensor_std=3).process_std is None


@pytest.mark.parametrize(("delay", "hold"), [(1, 4), (2, 1)])
def test_a_delay_is_noticed(delay, hold, tmp_path):
    x, u = run(lambda x, u, rng: 0.8 * x + 0.5 * u[-1 - delay] + 0.01 * rng.normal(), 7, 400, hold)
    with pytest.warns(jem.AccuracyWarning, match=f"lags={delay} is used"):
        jem.gp.fit(x[:-1], u, x[1:], sensor_std=0.1).save(tmp_path / "model.nc")
    model = jem.gp.load(tmp_path / "model.nc")
    assert model.names[:3] == ("x0", "x0_change1", "action_lag1")
    with warnings.catch_warnings(action="ignore"):
        found = [jem.empowerment(model, [0.0], n).value for n in (delay, delay + 1)]
    true = reference.gaussian_capacity(0.5 * np.array(THREE)[:, None], 0.01 * np.eye(1))
    assert found == pytest.approx([0, true], abs=0.05)


def test_lags_serve_a_log_of_outputs():
    x, u = run(lambda x, u, rng: cart(x, u[-1]), 0, 250, dims=2)
    model = jem.gp.fit(x[:-1, 0], u, x[1:, 0], sensor_std=0.03, lags=1)
    true = jem.Simulator(cart, THREE, sensor_std=0.03, sensor=lambda x: x[0])
    found = np.array(model.predict([0.0], [1.0, 1.0, -1.0]).mean[:, 0])
    assert found == pytest.approx(
        np.array(true.predict([0.0, 0], [1.0, 1, -1]).mean[:, 0]), abs=2e-3
    )
    expected = jem.empowerment(true, [0.0, 0.0]).value
    assert jem.empowerment(model, [0.0]).value == pytest.approx(expected, abs=0.02)


def test_equal_rounded_readings_are_no_wall():
    x, u = run(lambda x, u, _: 0.9 * x + 0.2 * u[-1], 299, 200)
    model = jem.gp.fit(x[:-1].round(2), u, x[1:].round(2), sensor_std=0.05)
    assert np.isinf(model.limits).all()
    with warnings.catch_warnings(action="ignore"):
        assert jem.empowerment(model, [x.min() + 0.1]).value == pytest.approx(1.816, abs=0.03)


def swings(fast):
    """Pendulum-v1's transitions, of which `fast` meet the top speed."""
    true, rng = gym_logs.pendulum(), np.random.default_rng(0)
    x, u = rng.uniform(-1, 1, (900, 2)) * [math.pi, 7.9], rng.choice(true.actions, 900)
    after = np.array(list(map(true.step, x, u)), float)
    rows = [*np.flatnonzero(abs(after[:, 1]) < 8)[:240], *np.flatnonzero(after[:, 1] == 8)[:fast]]
    return x[rows], u[rows], after[rows]


@quietly
@pytest.mark.parametrize("fast", [1, 2])
def test_a_few_rows_show_a_limit_and_what_it_does_to_the_angle(fast):
    true = gym_logs.pendulum()
    model = jem.gp.fit(*swings(fast), sensor_std=0.1, periods=true.periods)
    assert model.limits[1, 1] == 8
    assert model.posterior.reactions[0, 1, 1, 0] == pytest.approx(0.05, abs=0.003)
    assert jem.empowerment(model, [1, 7.5]).value == pytest.approx(0.004, abs=0.02)


def test_odd_rows_are_left_out_and_marked():
    x, u = run(lambda x, u, _: 0.9 * x + 0.2 * u[-1], 0, 200)
    after = x[1:].copy()
    after[[30, 90, 150]] *= 0.5
    with pytest.warns(jem.AccuracyWarning, match="leaves out 3 of the rows"):
        model = jem.gp.fit(x[:-1], u, after, sensor_std=0.05)
    assert model.report.rmse < 1e-3
    with pytest.warns(jem.AccuracyWarning, match="at this state the data is too thin"):
        assert jem.empowerment(model, x[90], 1).thin


@quietly
@pytest.mark.parametrize("kind", ["fail", "limits"])
def test_an_edge_within_the_noise_s_reach_is_sampled(kind):
    top = 1 if kind == "limits" else np.inf
    rng = np.random.default_rng(0)
    x, u = rng.uniform(-0.5, 1, 400), rng.choice(THREE, 400)
    after = np.minimum(x + 0.1 * u + 0.1 * rng.normal(size=400), top)
    model = jem.gp.fit(x, u, after, sensor_std=0.05, noise="process", **{kind: [(-9, 1)]})

    def step(key, x, u):
        return (x + 0.1 * u + 0.1 * jax.random.normal(key)).clip(max=top)

    true = jem.Environment(step, THREE, sensor_std=0.05, terminal=lambda x: x[0] > 1.00001)
    found, expected = (jem.empowerment(m, [0.9], 2).value for m in (model, true))
    assert found == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    "fails", [lambda x: x.sum(1) > 1, lambda x: (x**2).sum(1) > 1.1, lambda x: (x**2).sum(1) < 0.2]
)
def test_failure_of_any_shape(fails):
    states, fresh = np.random.default_rng(0).uniform(-1, 1, (2, 600, 2))
    found = jem.gp.failure.learn(states, fails(states), (None, None), None)
    right = [bool(found.holds(x, (None, None))) for x in fresh] == fails(fresh)
    assert right.mean() > 0.97
    with pytest.raises(ValueError, match="time limit"):
        jem.gp.failure.learn(states, np.arange(600) % 30 == 0, (None, None), None)


@quietly
def test_a_learned_failure_is_a_guess_beyond_the_data_and_a_stated_one_is_not():
    rng = np.random.default_rng(0)
    x, u = rng.uniform(-0.5, 1, 400), rng.choice(THREE, 400)
    after = x + 0.1 * u
    for options, thin in ({"terminated": after > 1}, True), ({"fail": [(-9, 1)]}, False):
        model = jem.gp.fit(x, u, after, sensor_std=0.05, **options)
        found = jem.empowerment_map(model, [[1.05], [1.2]], 1)
        assert (found.value.tolist(), found.thin.tolist()) == ([0, 0], [False, thin])


def test_impossible_pairs_of_cosine_and_sine_are_thin():
    x, u = run(lambda x, u, _: x + 0.5 + 0.2 * u[-1], 0, 120)
    x = np.hstack([np.cos(x), np.sin(x)])
    with pytest.warns(jem.AccuracyWarning, match="--angle NAME=COS:SIN"):
        model = jem.gp.fit(x[:-1], u, x[1:], sensor_std=0.1)
    assert jem.empowerment_map(model, [[0.6, 0.8], [1, 0], [0.9, -0.9]], 1).thin.tolist() == [
        0,
        0,
        1,
    ]


def test_deviations_are_near_those_of_the_exact_posterior():
    x, u = run(lambda x, u, rng: np.sin(3 * x) + u[-1] + 0.01 * rng.normal(), 0, 100)
    model, states = jem.gp.fit(x[:-1], u, x[1:], sensor_std=0.1), np.linspace(-3, 3, 20)[:, None]
    exact = reference_gp.Exact(model)(states, 1.0)[1] ** 0.5
    assert np.array([model.latent_std(x, 1.0) for x in states]) == pytest.approx(exact, rel=0.03)


def test_rows_with_a_missing_cell_are_left_out_and_counted(tmp_path):
    rows = [f"{k},{k},1,{k == 19}" for k in range(20)]
    rows[5], rows[11], rows[19] = "5,NaN,1,False", "11,11,,0", "19,19,,True"
    (tmp_path / "log.csv").write_text("\n".join(["t,x,u,terminated", "s,m,N,-", *rows]))
    log = jem.gp.read_log(tmp_path / "log.csv", state="x", action="u")
    assert log.states[:, 0].tolist() == [k for k in range(19) if k not in (4, 5, 11)]
    assert (log.units, log.terminated.nonzero()[0].tolist()) == (("m",), [15])
    assert "3 with an empty cell or NaN left out" in log.description
