import functools
import math

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy.linalg import solve_continuous_are

import jempower as jem
from jempower.quantities import tree
from jempower.systems import mechanics

# angle, speed, and 3-step empowerment at sensor_std 0.1 and 0.3, by float64 integration.
PENDULUM = np.array(
    [
        [0, 0, 3.67466, 2.35429],
        [math.pi, 0, 3.17978, 1.70201],
        [0.13, 2.08, 3.47353, 2.08591],
        [-0.18, -5.94, 3.29153, 1.82154],
        [-1.35, 5.07, 3.65450, 2.32112],
        [0.32, 7.27, 3.21823, 1.80154],
        [1.89, -5.03, 3.61571, 2.28540],
        [-1.92, 9.68, 2.90592, 1.56517],
        [-1.84, 2.5, 3.33983, 1.98787],
        [0.95, 7.98, 3.19818, 1.94962],
    ]
)


def exact(model, state, horizon):
    with jax.enable_x64():
        expanded = jax.jit(tree.expand, static_argnums=2)(model, np.array(state, float), horizon)
    noise = model.sensor_std**2 * np.eye(len(state))
    return reference.gaussian_capacity(expanded.state, noise, model.periods)


@pytest.mark.parametrize(("std", "column"), [(0.1, 2), (0.3, 3)])
def test_pendulum_reference_values(std, column):
    result = jem.empowerment_map(jem.systems.pendulum(sensor_std=std), PENDULUM[:, :2], horizon=3)
    assert (abs(result.value - PENDULUM[:, column]) <= result.error).all()
    assert result.error.max() <= 1e-3


def test_pendulum_under_jit_and_vmap_with_the_model_as_an_argument():
    batched = jax.jit(jax.vmap(lambda model, state: jem.empowerment(model, state, 3), (None, 0)))
    for std, column in (0.1, 2), (0.3, 3):
        result = batched(jem.systems.pendulum(sensor_std=std), PENDULUM[:, :2])
        assert result.converged.all()
        assert (abs(result.value - PENDULUM[:, column]) <= result.error).all()
    fine = jem.systems.pendulum(sensor_std=0.004)  # Too fine for either general lattice.
    result = batched(fine, PENDULUM[:, :2])
    assert abs(result.value[1] - exact(fine, PENDULUM[1, :2], 3)) <= result.error[1] <= 1e-3


def test_intrinsic_reward_inside_a_scan(first_plan):
    model = jem.systems.pendulum()

    def step(state, torque):
        state = model.step(state, torque)
        return state, (state, jem.empowerment(model, state, horizon=3).value)

    _, (states, rewards) = jax.lax.scan(step, jnp.array([math.pi, 0]), jnp.array([5.0, 5, -5, -5]))
    assert rewards == pytest.approx(jem.empowerment_map(model, states).value, abs=1e-3)


def test_pendulum_whose_outcomes_go_round_the_turn():
    model = jem.systems.pendulum(hold=2, sensor_std=0.2)
    result = jem.empowerment(model, [0, 0], horizon=3)
    assert abs(result.value - exact(model, [0, 0], 3)) <= result.error <= 1e-3


def test_pendulum_gradient_in_state_and_mass():
    def value(x):
        return jem.empowerment(jem.systems.pendulum(mass=x[2]), x[:2], 3).value

    x = np.array([0.3, 1.0, 1.0])
    ends = [
        [exact(jem.systems.pendulum(mass=y[2]), y[:2], 3) for y in (x + h, x - h)]
        for h in 1e-2 * np.eye(3)
    ]
    assert jax.grad(value)(x) == pytest.approx(-np.diff(ends).ravel() / 2e-2, abs=0.01)


def test_acrobot_agrees_with_gymnasium():
    env, model = gymnasium.make("Acrobot-v1").unwrapped, jem.systems.acrobot()
    env.reset(seed=0)
    env.dt = 0.05  # Gymnasium takes one Runge-Kutta step for each call.
    for state in np.random.default_rng(0).uniform(-3, 3, (10, 4)):
        for index, gymnasium_action in (0, 0), (1, 2):
            env.state = state
            for _ in range(4):
                env.step(gymnasium_action)
            with jax.enable_x64():
                after = np.asarray(model.step(state, model.actions[index]))
            assert after == pytest.approx(env.state, abs=1e-9)


def test_balance_gains_are_the_lqr_of_the_linearised_step():
    assert jem.systems.acrobot().params["gains"] == pytest.approx(
        [-189.28, -47.46, -89.39, -29.20], abs=0.005
    )
    model = jem.systems.acrobot(mass2=0.6, centre1=0.4, dt=1e-7)
    with jax.enable_x64():
        a, b = jax.jacfwd(model.step, (0, 1))(np.array([math.pi, 0, 0, 0]), np.zeros(2))
    a, b = (np.asarray(a) - np.eye(4)) / 1e-7, np.asarray(b)[:, :1] / 1e-7
    gains = (b.T @ solve_continuous_are(a, b, np.eye(4), np.eye(1)))[0]
    assert model.params["gains"] == pytest.approx(gains, rel=1e-4)


def test_balance_holds_the_handstand():
    model, state = jem.systems.acrobot(), jnp.array([-math.pi + 0.002, -0.002, 0, 0])
    state = jax.lax.fori_loop(0, 200, lambda _, x: model.step(x, model.actions[2]), state)
    assert np.abs(state) == pytest.approx([math.pi, 0, 0, 0], abs=1e-3)


def test_acrobot_step_is_differentiable_through_its_gains():
    def speed(x):
        model = jem.systems.acrobot(mass2=x[0])
        return model.step(jnp.array([math.pi + x[1], 0, 0, 0]), model.actions[2])[3]

    x = np.array([1.0, 0.002])
    with jax.enable_x64():
        expected = [float(speed(x + h) - speed(x - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
        assert np.asarray(jax.jit(jax.grad(speed))(x)) == pytest.approx(expected, rel=1e-5)


def test_acrobot_empowerment():
    model, state = jem.systems.acrobot(), [0.8, -0.5, 0, 0]
    result = jem.empowerment(model, state, horizon=5)
    assert abs(result.value - exact(model, state, 5)) <= result.error <= 5e-3
    assert len(result.sequences) < 243  # "Balance" mostly saturates, and repeats another action.


def test_one_model_serves_both_precisions():
    model = jem.systems.acrobot()
    step = functools.partial(jax.jit(model.step), action=np.array([0, 1]))
    single = np.asarray(step(np.ones(4)))
    with jax.enable_x64():
        assert np.asarray(step(np.ones(4))) == pytest.approx(single, abs=1e-5)


def test_series_sine():
    x = np.linspace(-50, 50, 100_001, dtype=np.float32)
    assert abs(jax.jit(mechanics.sin)(x) - np.sin(x.astype(float))).max() < 2.4e-7
    assert jax.vmap(jax.grad(mechanics.sin))(x[::50]) == pytest.approx(np.cos(x[::50]), abs=1e-6)


def test_bad_parameters():
    with pytest.raises(ValueError, match="mass must be positive"):
        jem.systems.pendulum(mass=0)
    with pytest.raises(ValueError, match="dt must be one number"):
        jem.systems.acrobot(dt=[0.1, 0.2])
