"""Controllers, continuous actions and `jempower control`."""

import math

import gymnasium
import jax
import jax.numpy as jnp
import matplotlib.image
import numpy as np
import pytest
import reference
import xarray
from scipy import optimize

import jempower as jem
from jempower.channels.water_filling import water_fill
from jempower.control.agents import best
from jempower.systems.acrobot import SWING_UP
from jempower.systems.pendulum import swing_up_cost

PENDULUM, HANGING = jem.systems.pendulum(), [math.pi, 0.0]


def balanced(states):
    return (abs(states[..., 0]) < 0.1) & (abs(states[..., 1]) < 0.5)


def test_the_pendulum_swings_up_and_stays(optimised):
    starts = np.vstack([HANGING, np.random.default_rng(0).uniform(-1, 1, (5, 2)) * [math.pi, 10]])
    episode = jem.control.run(PENDULUM, jem.control.greedy(PENDULUM), starts.reshape(2, 3, 2), 60)
    assert episode.states.shape == (2, 3, 61, 2)
    assert balanced(episode.states[0, 0, 14:]).all()
    assert balanced(episode.states[..., 20:, :]).all()
    one = episode[1, 0]
    successors = jax.vmap(jax.vmap(PENDULUM.step, (None, 0)), (0, None))(
        one.states[:-1], PENDULUM.actions
    )
    values = jem.empowerment_map(PENDULUM, successors).value
    taken = values[range(60), np.searchsorted(PENDULUM.actions, one.actions)]
    assert (values.max(1) - taken < 0.011).all()
    assert (abs(taken - one.scores) <= one.errors + 1e-3).all()
    assert one.plot()[0].lines[0].get_ydata() == pytest.approx(np.cos(one.states[:, 0]), abs=1e-6)


def test_it_does_so_on_a_model_learned_from_no_data():
    """Once the model is sure, the optimistic explorer is the greedy controller on it."""
    explorer = jem.exploration.optimistic(PENDULUM.replace(step=lambda *_: 1 / 0))
    result = jem.exploration.run(
        PENDULUM, explorer, 130, start=HANGING, episode_steps=100, cost=swing_up_cost
    )
    assert balanced(result.states[0, 80:100]).all()
    assert balanced(result.states[0, 115:]).all()
    assert result.curves["cost"][0, 1] < 0.6 * result.curves["cost"][0, 0]
    assert len(result.model().transitions.states) == 130
    assert len(result.plot()) == 2


def test_the_acrobot_catches_and_holds_the_handstand():
    model = jem.systems.acrobot(**SWING_UP)
    episode = jem.control.run(
        model, jem.control.greedy(model, 4), [math.pi + 0.01, -0.01, 0, 0], 80
    )
    assert (np.cos(episode.states[:, 0]) < -0.95).all()


def ledge(**options):
    """On a line, with failure to the left of 0 and no number to the right of 10."""
    return jem.Simulator(
        lambda x, u: x + u + 0 * jnp.sqrt(10 - x),
        [-1.0, 0.0, 1.0],
        sensor_std=0.05,
        terminal=lambda x: x[0] < -0.5,
        **options,
    )


def test_own_loops_scans_and_batches_agree():
    model, plan = ledge(), jem.Plan(lattice=(192,))
    agent = jem.control.greedy(model, 2, plan=plan)
    starts = np.array([[0.0], [9.0]])
    episode = jem.control.run(model, agent, starts, 60, key=3)
    assert (episode.states[:, 2:] >= 1).all()
    assert (episode.states <= 9).all()
    assert episode.scores[:, 2:] == pytest.approx(math.log(5), abs=1e-3)
    assert len(np.unique(episode.actions)) == 3  # Ties go every way.
    traced = jax.jit(lambda x: jem.control.run(model, agent, x, 60, key=3).states)(starts)
    assert (traced == episode.states).all()
    assert (jem.control.run(model, agent, starts, 60, key=4).states != episode.states).any()
    assert agent.step(agent.init(), [0.0])[1].action == 1
    with pytest.warns(jem.AccuracyWarning, match="1 of 1 decisions.*NaN"):
        assert np.isnan(jem.control.run(model, agent, [12.0], 1).scores).all()


def test_process_noise_gives_the_expected_empowerment():
    model = jem.Simulator(
        lambda x, u: x + u * jnp.cos(x), [-1.0, 1.0], sensor_std=0.5, process_std=0.1
    )
    agent = jem.control.greedy(model, 1, plan=jem.Plan(lattice=(32,)))
    decision = agent.step(agent.init(), [0.7])[1]
    nodes, weights = np.polynomial.hermite_e.hermegauss(9)
    values = [
        reference.gaussian_capacity(np.cos(x) * np.array([[-1], [1]]), np.array([[0.26]]))
        for x in 0.7 - math.cos(0.7) + 0.1 * nodes
    ]
    assert decision.action == -1
    assert decision.score == pytest.approx(np.average(values, weights=weights), abs=1e-3)


def test_the_winner_is_solved_to_tol_even_after_the_rough_leader_falls():
    """To the right the Gaussians miss a cliff, and to the left they miss a bend."""

    def step(s, u):
        far = s[0] + jnp.where(s[0] > 0, 0.6 * u, 0.3 * u + 0.8 * (s[0] + 10) ** 2)
        return jnp.array([jnp.where(abs(s[0]) < 1, 10 * u, far), 0.0])

    model = jem.Simulator(
        step,
        [-1.0, 1.0],
        sensor=lambda s: s[:1],
        sensor_std=0.2,
        process_std=lambda s, u: jnp.array([0.2 * (abs(s[0]) > 1), 1.5 * (s[0] > 1)]),
        terminal=lambda s: abs(s[1]) > 1,
    )
    agent = jem.control.greedy(model, 2)
    decision = agent.step(agent.init(), [0.0, 0.0])[1]
    assert (decision.action, decision.status) == (-1, jem.Status.CONVERGED)
    assert decision.error <= 0.01


def test_ties_are_fair_and_nan_is_never_picked():
    scores, draws = jnp.array([np.nan, -2, -1.0001, -1, np.nan, -1]), (np.arange(300) + 0.5) / 300
    picks = jax.vmap(lambda draw: best(scores, draw, 1e-3))(draws)
    assert np.bincount(picks).tolist() == [0, 0, 100, 100, 0, 100]


def test_a_table_in_a_gymnasium_loop():
    env = gymnasium.make("FrozenLake-v1")
    lake = jem.TabularMDP.from_gymnasium(env)
    expected = lake.to_dense() @ jem.empowerment_map(lake, horizon=2).value
    agent = jem.control.greedy(lake, 2)
    memory, state = agent.init(jax.random.PRNGKey(0)), env.reset(seed=0)[0]
    for _ in range(30):
        memory, decision = agent.step(memory, state)
        assert expected[state, decision.index] == pytest.approx(expected[state].max(), abs=1e-4)
        state = env.step(int(decision.index))[0]
    episode = jem.control.run(lake, agent, np.zeros(400, int), 1)
    shares = np.bincount(episode.states[:, 1], minlength=16) / 400
    assert shares == pytest.approx(lake.to_dense()[0, episode.actions[:, 0]].mean(0), abs=0.08)


def test_value_iteration():
    line = jem.Simulator(lambda x, u: x + u, [-1.0, 0.0, 1.0], sensor_std=1)
    agent = jem.control.value_iteration(
        line, lambda x: abs(x[0]), jem.Grid(x=(-4, 4, 9)), discount=0.5
    )
    assert agent.values == pytest.approx([4.25, 2.5, 1, 0, 0, 0, 1, 2.5, 4.25], abs=1e-3)
    agent = jem.control.value_iteration(PENDULUM, swing_up_cost, jem.Grid.of(PENDULUM, 201))
    assert (abs(jem.control.run(PENDULUM, agent, HANGING, 40).states[15:, 0]) < 0.1).all()
    assert agent.plot().get_xlabel() == "angle (rad)"


def _linear(state, action, p):
    return p["a"] @ state + p["b"] @ action


@pytest.mark.parametrize("shape", [(1, 5), (2, 30), (3, 3), (4, 40), (9, 3), (6, 6)])
def test_water_filling_agrees_with_float64_over_many_scales(shape):
    rng, rank = np.random.default_rng(0), min(shape)
    left, _, right = np.linalg.svd(rng.normal(size=(200, *shape)), full_matrices=False)
    values = -np.sort(-(10 ** rng.uniform(-2, 3, (200, rank))))
    found, rounding = jax.vmap(water_fill, (0, None))(left * values[:, None] @ right, 1.0)
    levels = ((1 + (values**-2).cumsum(1)) / np.arange(1, rank + 1)).min(1, keepdims=True)
    exact = np.log(np.maximum(levels * values**2, 1)).sum(1) / 2
    assert (abs(found - exact) <= 3 * rounding + 1e-6 * (1 + exact)).all()


@pytest.mark.parametrize("power", [1e-4, 0.3, 100.0])
def test_water_filling_on_a_linear_system(power):
    rng = np.random.default_rng(0)
    a, b, std = rng.normal(size=(3, 3)) / 2, rng.normal(size=(3, 2)), np.array([0.1, 1, 3])
    model = jem.Simulator(
        _linear, np.eye(2), sensor_std=std, process_std=0.2, params={"a": a, "b": b}, hold=2
    )
    powers = [np.linalg.matrix_power(a, k) for k in range(8)]
    gains = np.hstack([(powers[k] + powers[k + 1]) @ b for k in range(0, 8, 2)])
    noise = np.diag(std**2) + 0.04 * sum(m @ m.T for m in powers)
    squares = np.linalg.eigvals(np.linalg.solve(noise, gains @ gains.T)).real
    level = optimize.brentq(
        lambda x: np.maximum(x - 1 / squares, 0).sum() - power, 0, 1e6, xtol=1e-14
    )
    exact = 0.5 * np.log(np.maximum(level * squares, 1)).sum()
    result = jem.empowerment(model, [1, 2, 3], 4, power=power)
    assert abs(result.value - exact) <= result.error < 1e-4
    many = jem.empowerment_map(model, rng.normal(size=(5, 3)), 4, power=power)
    assert many.value == pytest.approx(exact, abs=1e-4)
    assert many.settings["power"] == power
    slope = jax.grad(lambda p: jem.empowerment(model, [1, 2, 3], 4, power=p).value)(power)
    assert slope == pytest.approx(0.5 / level, rel=1e-3)


def test_continuous_actions_on_a_learned_model_and_at_failures(learned_pendulum):
    learned, true = (
        jem.empowerment(m, [0.5, 1.0], 3, power=2.0) for m in (learned_pendulum, PENDULUM)
    )
    assert learned.value == pytest.approx(float(true.value), abs=5e-3)
    assert 0 < learned.uncertainty < 0.01
    with pytest.warns(jem.AccuracyWarning, match="1 of 3 states have no value"):
        result = jem.empowerment_map(ledge(), [[-1.0], [3.0], [11.0]], 2, power=1.0)
    assert result.value[:2] == pytest.approx([0, 0.5 * math.log(801)], abs=1e-5)
    with pytest.raises(ValueError, match="power= is for a simulator"):
        jem.empowerment(jem.systems.taxi(), 0, power=1.0)


def test_the_gradient_controller_swings_the_pendulum_up():
    model = jem.systems.pendulum(dt=0.01)
    episode = jem.control.run(model, jem.control.gradient(model, 50), HANGING, 900)
    assert balanced(episode.states[-200:]).all()
    assert set(episode.actions) == {-5, 5}


def test_the_cart_pole_is_that_of_gymnasium():
    env, model = gymnasium.make("CartPole-v1").unwrapped, jem.systems.cartpole()
    env.reset()
    env.state, env.tau, env.x_threshold, env.theta_threshold_radians = (0.1, -1, 2, 3), 1e-5, 9, 9
    for _ in range(2000):
        env.step(1)
    assert model.step([0.1, 2, -1, 3], 10.0) == pytest.approx(
        np.array(env.state)[[0, 2, 1, 3]], abs=1e-4
    )


def test_the_command(command):
    code, out, err = command("control cartpole --steps 330")
    assert (code, err) == (0, "")
    data = xarray.load_dataset("cartpole-control.nc")
    assert (data.format_version, data.states.shape) == (1, (331, 4))
    assert (abs(data.states[-50:, 1]) < 0.1).all()
    assert matplotlib.image.imread("cartpole-control.png").std() > 0.05
    code, out, err = command("control taxi --horizon 2 --steps 3 --animate t.gif")
    assert (code, err) == (0, "")
    assert "from state 252" in out
    assert matplotlib.image.imread("t.gif").std() > 10
    assert "give the state to start from" in command("control chain")[2]
    assert "--power is for simulators" in command("control taxi --power 1")[2]
