"""Gaussian propagation, through Gaussian processes and through simulators."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import reference_gp

import jempower as jem
from jempower.gp import conditioning
from jempower.gp.dynamics import Dynamics
from jempower.gp.learning import Fit, Recipe
from jempower.gp.posterior import Hyperparameters
from jempower.gp.transitions import Transitions
from jempower.models import propagation
from jempower.numerics import float64
from jempower.numerics.angles import wrap

TURN = 2 * math.pi


def test_published_value():
    x, ones = np.array([-1, 0, 1.5]), np.ones(1)
    data = Transitions.of(x, 0 * x, x + np.sin(x))
    hyper = Hyperparameters(np.ones((1, 2)), ones, 0.1 * ones, 0 * ones)
    limits = np.array([[-np.inf], [np.inf]])
    packed = float64.pack(conditioning.condition(data, [None], hyper, limits, most_centres=8)[0])
    for wide, tol in (False, 2e-7), (True, 1e-9):
        with jax.enable_x64(wide):
            found = Dynamics((None,)).exact(packed, 0.3 * ones, 0.5 * np.eye(1), *jnp.zeros((2, 1)))
        mean, variance, cross = (float(x.ravel()[0]) for x in found)
        change = mean - 0.3, variance - 2 * cross + 0.5, cross - 0.5
        assert change == pytest.approx((0.2424595413, 0.3630552661, 0.3767286767), abs=2 * tol)


@functools.cache
def four_dimensions(max_centres):
    """Two angles of different periods between two plain dimensions, and two controls."""
    rng = np.random.default_rng(0)
    x, u = rng.uniform(-1, 1, (120, 4)) * [2, math.pi, 2, 180], rng.choice([-1.0, 1.0], (120, 2))
    a, b, c, d = x.T * np.array([1, 1, 1, math.pi / 180])[:, None]
    change = (
        np.sin(b + c) + u[:, 0],
        0.3 * a * np.cos(d),
        np.sin(2 * a) * u[:, 1],
        20 * np.sin(b - d),
    )
    after = x + np.column_stack(change) + 0.02 * rng.normal(size=x.shape)
    periods, data = (None, TURN, None, 360.0), Transitions.of(x, u, after)
    lengths = rng.uniform(0.8, 2.5, (4, 6))
    hyper = Hyperparameters(
        lengths, np.array([1, 0.5, 1, 20]), np.full(4, 0.05), rng.normal(size=4)
    )
    limits = np.array([[-np.inf] * 4, [np.inf] * 4])
    posterior, *_ = conditioning.condition(
        data, periods, hyper, limits, most_centres=max_centres, fewest_centres=128
    )
    recipe, marks = Recipe(False, max_centres, False), np.zeros(120, np.uint8)
    fit = Fit(Dynamics(periods), recipe, data, marks, posterior, None)
    return jem.gp.LearnedModel(actions=u[:2], sensor_std=1, **fit.parts())


@pytest.mark.parametrize("max_centres", [128, 40], ids=["exact", "sparse"])
@pytest.mark.parametrize("width", [0.01, 0.3, 0.7])
def test_moments_match_sampling_through_angles(max_centres, width):
    model, action = four_dimensions(max_centres), np.array([1.0, -0.3])
    assert np.count_nonzero(model.posterior.weights[0]) == min(max_centres, 120)
    scale = np.array([1, 1, 1, 57])
    root = np.random.default_rng(1).normal(size=(4, 4)) * width / 2 * scale[:, None]
    mean, covariance = np.array([0.5, 3.1, -1, -178]), root @ root.T

    @jax.jit
    @jax.vmap
    def one(x):
        change = wrap(model.step(x, action) - x, np.array([0, TURN, 0, 360]))
        return change, model.latent_std(x, action) ** 2

    textbook = functools.partial(reference_gp.Exact(model), action=action)
    predict = textbook if max_centres > 120 else lambda x: np.array(one(x), float)
    expected = reference_gp.sampled_moments(predict, mean, covariance)
    found = model.predict(mean, [action], covariance=covariance)
    std = expected[1].diagonal() ** 0.5
    assert (abs(found.mean[1] - expected[0]) < 0.003 * std).all()
    assert (abs(found.covariance[1] - expected[1]) < 0.005 * np.outer(std, std)).all()
    room = 0.005 * np.outer(covariance.diagonal() ** 0.5, std)
    assert (abs(found.cross_covariance[0] - expected[2]) < room).all()


def test_covariances_stay_positive_at_any_width(learned_pendulum):
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(60, 2, 2)) * np.logspace(-8, 3, 60)[:, None, None]
    roots[::3, :, 1] = 0
    states = rng.normal(size=(60, 2)) * 8

    def predict(state, covariance):
        return learned_pendulum.predict(state, np.tile([5.0, -5.0], 10), covariance=covariance)

    found = jax.vmap(predict)(states, roots @ roots.mT)
    assert np.isfinite(found.mean).all()
    assert (np.abs(found.mean[:, 1:, 1]) <= 10.0001).all()
    values = np.linalg.eigvalsh(np.array(found.covariance[:, 1:], float))
    assert (values[..., 0] >= -1e-6 * values[..., 1]).all()
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("std", [3.0, 30.0])
def test_inputs_wider_than_the_length_scales(learned_pendulum, std):
    unclipped = learned_pendulum.posterior._replace(limits=np.array([[-np.inf] * 2, [np.inf] * 2]))
    model, covariance = (
        learned_pendulum.replace(params=float64.pack(unclipped)),
        [[1, 0.8 * std], [0.8 * std, std**2]],
    )

    @jax.jit
    @jax.vmap
    def one(x):
        return wrap(model.step(x, 2.5) - x, np.array([TURN, 0])), model.latent_std(x, 2.5) ** 2

    expected = reference_gp.sampled_moments(lambda x: np.array(one(x), float), [1, 2], covariance)
    found = model.predict([1, 2], [2.5], covariance=covariance)
    assert found.covariance[1, 1, 1] == pytest.approx(expected[1][1, 1], rel=0.005)
    assert found.mean[1, 1] == pytest.approx(expected[0][1], abs=0.01)


def test_small_variances_survive_float32(learned_pendulum):
    textbook, belief = (
        reference_gp.Exact(learned_pendulum),
        (np.array([3.0, 1.0]), np.zeros((2, 2))),
    )
    found = learned_pendulum.predict(belief[0], [5.0, 0.0, -2.5])
    for torque in 5.0, 0.0, -2.5:
        belief = textbook.step(*belief, torque)
    assert belief[1].max() < 1e-4
    assert found.mean[-1] == pytest.approx(belief[0], abs=2e-4)
    assert found.covariance[-1] == pytest.approx(belief[1], rel=0.05, abs=5e-8)
    axes = found.plot(observed=found.mean + np.array([TURN, 0]))
    assert axes[0].lines[1].get_ydata() == pytest.approx(np.array(found.mean[:, 0]), abs=1e-5)
    assert axes[1].get_ylabel() == "speed (rad/s)"


@pytest.mark.parametrize("mean", [-9.0, 0.2, 1.0, 30.0])
def test_clipping(mean):
    covariance = np.array([[1.0, 0.6], [0.6, 2.0]])
    low, high = np.array([-np.inf, -1]), np.array([np.inf, 1.5])
    expected = reference_gp.sampled_moments(
        lambda x: (x.clip(low, high) - x, 0 * x), [0.0, mean], covariance
    )
    found = propagation.clipped(
        propagation.Moments(jnp.array([0, mean]), *[covariance] * 2), low, high
    )
    for one, other in zip(found, expected, strict=True):
        assert one == pytest.approx(other, abs=2e-3)


def test_process_noise_in_a_linear_system_is_exact():
    a, std, actions = np.array([[1, 0.5], [-0.2, 1.1]]), np.array([0.0, 0.15]), [-1.0, 0.0, 1.0]
    model = jem.Simulator(
        lambda x, u: a @ x + jnp.array([0, 1]) * u, actions, sensor_std=0.2, process_std=std, hold=2
    )
    means, covariance = np.array([[1.0, 0.0]]), np.zeros((2, 2))
    for step in range(4):
        means = means.repeat(3, 0) if step % 2 == 0 else means
        means = means @ a.T + np.outer(np.resize(actions, len(means)), [0, 1])
        covariance = a @ covariance @ a.T + np.diag(std**2)
    assert model.predict([1, 0], [1.0] * 4).covariance[-1] == pytest.approx(covariance, abs=1e-5)
    result = jem.empowerment(model, [1, 0], 2)
    exact = reference.gaussian_capacity(means, covariance + 0.04 * np.eye(2))
    assert abs(result.value - exact) <= result.error + 5e-5
    assert result.uncertainty is None


@pytest.mark.parametrize("std", [0.4, 1.0, 1.6, 12.0])
def test_noise_that_spreads_round_an_angle(std):
    actions = np.array([[0, 0], [2.5, 0.3], [-2.9, 0], [1, 1.5]])
    model = jem.Simulator(
        lambda x, u: jnp.array([x[0] + x[1], x[1]]) + u,
        actions,
        sensor_std=0.3,
        process_std=[std, 0.3],
        periods=(TURN, None),
    )
    shear, noise = np.array([[1, 1], [0, 1]]), np.diag([std**2, 0.09])
    means = ((actions @ shear.T)[:, None] + actions).reshape(-1, 2)
    covariance = shear @ noise @ shear.T + noise + 0.09 * np.eye(2)
    exact = reference.gaussian_capacity(means, covariance, model.periods, points=2**15)
    for plan in None, jem.Plan(points=8192):
        result = jem.empowerment(model, [0, 0], 2, plan=plan, tol=plan and 0.01)
        assert abs(result.value - exact) <= result.error + 1e-4


def test_process_noise_matches_simulation_across_the_seam():
    model, torques = jem.systems.pendulum().replace(process_std=[0.02, 0.05]), [5.0, -5.0, 0.0, 2.5]

    def simulate(key):
        state = jnp.array([3.0, 0.0])
        for torque, one in zip(torques, jax.random.split(key, 4), strict=True):
            state = model.sample(state, torque, one)
        return state

    ends = np.array(jax.jit(jax.vmap(simulate))(jax.random.split(jax.random.key(0), 40_000)))
    ends[:, 0] %= TURN
    found = model.predict([3.0, 0.0], torques)
    assert found.mean[-1] == pytest.approx(ends.mean(0), abs=3e-3)
    assert found.covariance[-1] == pytest.approx(np.cov(ends.T), rel=0.04, abs=1e-4)
