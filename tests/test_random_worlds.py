"""Noisy simulators and environments, against densities, exact tables and closed forms."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import problems
import pytest
import reference
import xarray

import jempower as jem
from jempower.runtime.executor import Executor

TURN = [2 * math.pi]


def walk(x, u):
    return x + u


def walker(step, **options):
    options = {"process_std": 0.1, "sensor_std": 0.05, "terminal": lambda x: x[0] > 1} | options
    return jem.Simulator(walk, [0, -step, step], **options)


def cart(state, force):
    speed = state[1] + 0.5 * force
    return jnp.array([state[0] + 0.5 * speed, speed])


def pendulum(state, torque):
    speed = state[1] + 0.2 * (9.81 * jnp.sin(state[0]) + torque)
    return jnp.array([state[0] + 0.2 * speed, speed])


def gusts(key, x, u):
    return x + u + jax.random.bernoulli(key, 0.3)


def within(result, exact, slack=0.0):
    return np.all(result.converged & (abs(result.value - exact) <= result.error + slack))


# By 32,000 or more Sobol particles, in two computations that agree within 0.002.
@pytest.mark.parametrize(
    ("make", "state", "horizon", "truth"),
    [
        (lambda: walker(0.01), [0.975], 3, 0.009),
        (lambda: walker(0.1), [0.81], 2, 0.472),
        (
            lambda: jem.Simulator(
                cart,
                [-1.0, 0, 1],
                sensor_std=0.3,
                process_std=(0, 0.1),
                terminal=lambda s: abs(s[0]) > 2,
            ),
            [1.74, 1],
            3,
            0.299,
        ),
        (
            lambda: jem.Simulator(
                lambda x, u: x + 0.2 * (x - x**3 + u),
                [0, -0.1, 0.1],
                hold=10,
                process_std=0.05,
                sensor_std=0.1,
            ),
            [0],
            3,
            0.470,
        ),
        (
            lambda: jem.Simulator(
                pendulum,
                [-3.0, 0, 3],
                hold=3,
                process_std=(0, 0.3),
                sensor_std=0.2,
                periods=(*TURN, None),
            ),
            [0, 0],
            3,
            2.120,
        ),
        (lambda: jem.Environment(gusts, [0.0, -1, 1], sensor_std=0.1), 0.0, 3, 1.0605),
        (
            lambda: jem.Simulator(
                walk,
                [-2.0, 0, 2],
                sensor_std=0.2,
                process_std=1,
                periods=TURN,
                sensor=lambda x: x,
                sensor_periods=TURN,
            ),
            [0],
            2,
            0.1378,
        ),
        (
            lambda: jem.Simulator(
                lambda s, u: s.at[0].add(u),
                [-0.1, 0, 0.1],
                sensor_std=0.05,
                process_std=0.02,
                sensor=lambda s: s[0] - s[1],
            ),
            [1e6, 1e6],
            2,
            0.9036,
        ),
    ],
    ids=["cliff", "ledge", "wall", "double-well", "pendulum", "gusts", "angle", "far-away"],
)
def test_noisy_systems_have_their_true_values(make, state, horizon, truth):
    assert within(jem.empowerment(make(), state, horizon), truth)


# The last seed's outcomes are slightly skewed.
@pytest.mark.parametrize("seed", [2, 3, 8, 9, 14, 15, 20, 21, 50092])
def test_random_noisy_lines_match_their_densities(seed):
    *arguments, exact = problems.noisy_line(seed)
    assert within(jem.empowerment(*arguments, key=seed), exact)


def test_process_noise_may_depend_on_the_state_and_the_action():
    def noise(x, u):
        return 0.05 + 0.3 * abs(u) + 0.1 * x**2

    model = jem.Simulator(
        lambda x, u: 0.5 * x + 0 * u, [0.0, 1], sensor_std=0.05, process_std=noise
    )
    rows = reference.noisy_line_channel(lambda x, u: x / 2, noise, (-9, 9), [0, 1], 0.5, 2, 0.05)
    assert within(jem.empowerment(model, [0.5], 2), reference.capacity(rows + 1e-30, 1e-6)[0])


def test_outcomes_of_any_shape_in_four_dimensions():
    def step(key, x, u):
        return x + u * jnp.array([1, -1, 1, 1]) / 2 + jax.random.rademacher(key, (), float) / 2

    means = np.add.outer([[-0.5], [0.5]] * np.array([1, -1, 1, 1]), [-0.5, 0.5]).transpose(0, 2, 1)
    # The two sources lie along axes with a product of 1/2, in a plane.
    plane = np.linalg.svd(means.reshape(4, 4))[2][:2]
    grid = np.stack(np.meshgrid(*[np.linspace(-8, 8, 90)] * 2), -1).reshape(-1, 1, 1, 2)
    rows = np.exp(-0.5 * ((grid - means @ plane.T) ** 2).sum(-1)).sum(2).T
    result = jem.empowerment(jem.Environment(step, [-1.0, 1], sensor_std=1), np.zeros(4), 1)
    assert within(result, reference.capacity(rows)[0])


def test_gradients_follow_the_samples_and_are_refused_beside_a_failure():
    def value(x, model):
        return jem.empowerment(model, x[None], 2).value

    def bend(x, u, xp=jnp):
        return x + 0.4 * xp.sin(3 * x) + u

    def exact(x):
        mean = functools.partial(bend, xp=np)
        rows = reference.noisy_line_channel(mean, lambda *_: 0.2, (-9, 9), [-0.2, 0.2], x, 2, 0.1)
        return reference.capacity(rows + 1e-30)[0]

    bent = jem.Simulator(bend, [-0.2, 0.2], sensor_std=0.1, process_std=0.2)
    assert jax.grad(value)(jnp.array(0.2), bent) == pytest.approx(
        (exact(0.21) - exact(0.19)) / 0.02, abs=0.02
    )
    with pytest.raises(ValueError, match="within the noise's reach"):
        model = jem.Environment(gusts, [0.0, 1])
        jax.grad(lambda x: jem.empowerment(model, x, 1).value)(0.0)
    executor = Executor(jem.quantities.OpenLoop(2), walker(0.1), np.zeros(1))
    problems = jax.jit(jax.vmap(executor.prepare))(np.array([[0.0], [0.9]]))[1]
    assert executor.method.lacks_gradient(problems, 0.01).tolist() == [False, True]


def test_a_noisy_walker_keeps_away_from_its_cliff(optimised):
    model = walker(0.1, process_std=0.05)
    episode = jem.control.run(model, jem.control.greedy(model, tol=0.03), [0.9], 60)
    assert episode.states.max() < 1
    assert np.median(episode.states) < 0.8


@pytest.mark.filterwarnings("ignore:.*doubtful score")  # Now and then one ends on the threshold.
def test_the_bicycle_stays_up(optimised):
    bicycle = jem.systems.bicycle()
    episode = jem.control.run(bicycle, jem.control.greedy(bicycle), [0.05, 0, 0, 0], 200)
    assert np.abs(episode.states[:, 0]).max() < math.radians(12)
    idle = functools.reduce(lambda x, _: bicycle.step(x, [0, 0]), range(100), [0.05, 0, 0, 0])
    assert bicycle.has_failed(idle)
    wobbly = jem.systems.bicycle(noise=0.02)
    ends = [wobbly.sample([0, 0, 0, 0], [0, 0], jax.random.key(k))[2] for k in range(2)]
    assert 0 < abs(ends[0] - ends[1]) < 0.01


@pytest.mark.parametrize("call", [jem.empowerment, jax.jit(jem.empowerment, static_argnums=2)])
def test_tables_written_as_environments(call):
    for seed in range(1, 30, 3):
        model, horizon, exact = problems.table_as_environment(seed)
        assert within(call(model, 0, horizon, key=seed), exact)


def test_the_key_decides_the_value():
    model = jem.Environment(gusts, [0.0, -1, 1])
    first, again, other = (jem.empowerment(model, 0.0, 3, key=key) for key in (1, 1, 2))
    assert first.value == again.value != other.value
    assert within(first, 1.0605, 1e-4)


def test_noise_that_cannot_be_steered_is_no_control():
    def step(key, state, action):
        return {"place": state["place"] + action, "static": jax.random.randint(key, (), 0, 2**20)}

    model, start = jem.Environment(step, 2), {"place": 0, "static": 0}
    with pytest.warns(jem.AccuracyWarning, match="give a sensor"):
        result = jem.empowerment(model, start, 2)
    assert result.status == jem.Status.SAMPLE_LIMIT
    assert abs(result.value - math.log(3)) <= result.error
    assert within(
        jem.empowerment(model.replace(sensor=lambda x: x["place"]), start, 2), math.log(3)
    )
    assert jem.empowerment(model.replace(sensor=lambda x: x["static"] % 9), start, 2).value < 1e-4


def on_a_board(key, state, action):
    move = jnp.array([[0, 1], [1, 0], [0, -1], [-1, 0], [0, 0]])[action]
    return state | {"cell": jnp.clip(state["cell"] + move, -30, 30)}


def test_a_step_that_ignores_its_key_is_counted_exactly():
    model = jem.Environment(on_a_board, 5)
    start = {"cell": jnp.zeros(2, int), "flag": True, "key": jax.random.key(0)}
    for horizon in 2, 12:
        exact = pytest.approx(math.log(2 * horizon * (horizon + 1) + 1), abs=1e-6)
        result = jem.empowerment(model, start, horizon)
        assert result.value == exact
        assert result.sequences.shape == (round(math.exp(result.value)), horizon)
        assert jax.jit(lambda x, n=horizon: jem.empowerment(model, x, n))(start).value == exact
    assert jem.empowerment(model, start, 500).value == pytest.approx(math.log(61**2))
    cramped = jax.jit(lambda x: jem.empowerment(model, x, 6, budget=8))(start)
    assert cramped.status == jem.Status.BUDGET_LIMIT


def test_an_environment_goes_wherever_a_model_does(command, tmp_path):
    (tmp_path / "world.py").write_text(
        "import jax, jax.numpy as jnp, jempower as jem\n"
        "def step(key, s, a):\n"
        "    return {'x': jnp.clip(s['x'] + (a - 1) * jax.random.bernoulli(key, 0.9), 0, 8)}\n"
        "hall = jem.Environment(step, 3, states={'x': jnp.arange(9)})\n"
    )
    assert command("map world.py:hall --horizon 2 --out hall.zarr")[0] == 0
    moves = np.eye(9)[np.clip(np.arange(9)[:, None] + [-1, 0, 1], 0, 8)]
    exact = jem.empowerment_map(jem.TabularMDP(0.9 * moves + 0.1 * moves[:, 1:2]), horizon=2)
    assert within(jem.load_map("hall.zarr"), exact.value)
    assert command("control world.py:hall --horizon 2 --tol 0.05 --start 0 --steps 8")[0] == 0
    with xarray.open_dataset("hall-control.nc") as episode:
        assert episode["states.x"][-1] >= 2


@pytest.mark.parametrize(
    ("options", "state", "cause"),
    [
        ({"step": lambda key, x, a: (x, 0.0)}, 0, "structure of the state"),
        ({"step": lambda key, x, a: x + 0.5}, 0, "is int32 of shape"),
        ({"terminal": lambda x: jnp.stack([x > 0, x < 0])}, 0, "one bool"),
        ({}, {"x": math.nan}, r"state\['x'\] holds NaN"),
        (
            {"step": lambda _, x, a: (x[0] + jax.random.bernoulli(x[1]), x[1])},
            (0, jax.random.key(0)),
            "key in the state",
        ),
    ],
)
def test_bad_environments_are_refused(options, state, cause):
    with pytest.raises(ValueError, match=cause):
        jem.empowerment(
            jem.Environment(**{"step": lambda key, x, a: x + a, "actions": 2} | options), state
        )


def test_a_step_that_gives_nan_has_no_value_and_an_endless_search_stops(monkeypatch):
    model = jem.Environment(lambda key, x, a: jnp.sqrt(x + a), [0.0, -2])
    with pytest.warns(jem.AccuracyWarning, match="NaN"):
        assert jem.empowerment_map(model, np.array([4.0, 1e4]), 2).status.tolist() == [6, 0]
    monkeypatch.setattr("jempower.quantities.survey.MAX_STATES", 5000)
    with pytest.raises(MemoryError, match="limit of 5,000 states"):
        jem.empowerment(jem.Environment(lambda key, x, a: 2 * x + a, 2), 1, 30)
    with pytest.raises(MemoryError, match="100"):
        jem.TabularMDP.from_function(lambda x, a: x + a, 0, [0, 1], max_states=100)


def test_tables_from_a_function_and_from_a_log():
    table = jem.TabularMDP.from_function(
        lambda x, a: {min(x + a, 3): 0.75, -1: 0.25}, 0, [0, 1], terminal=lambda x: x < 0
    )
    assert set(table.states) == {0, 1, 2, 3, None}
    assert jem.empowerment(table, 0, 1).value == pytest.approx(0.75 * math.log(2), abs=1e-5)
    rng = np.random.default_rng(0)
    log = rng.integers(6, size=200), rng.integers(4, size=200), rng.integers(6, size=200)
    raw, corrected = (jem.TabularMDP.from_transitions(*log, corrected=x) for x in (False, True))
    assert jem.empowerment_map(raw, horizon=1).value.min() > 0.15
    assert jem.empowerment_map(corrected, horizon=1).value.max() < 0.02


def test_four_rooms_agrees_with_its_table():
    pytest.importorskip("gymnax")
    for changes, horizon in ({}, 3), ({"fail_prob": 0.0}, 50):
        env, params, states, table = problems.four_rooms(**changes)
        result = jem.empowerment_map(jem.Environment.from_gymnax(env, params), states, horizon)
        assert within(result, jem.empowerment_map(jem.TabularMDP(table), horizon=horizon).value)


def test_a_doomed_cart_pole_has_none_and_a_time_limit_is_no_failure():
    env, params = pytest.importorskip("gymnax").make("CartPole-v1")
    model, state = jem.Environment.from_gymnax(env, params), env.reset(jax.random.key(0), params)[1]
    assert jem.empowerment(model, state.replace(theta=0.2, theta_dot=2.0), 3).value == 0
    assert jem.empowerment(model, state.replace(time=499), 3).value == pytest.approx(math.log(8))
