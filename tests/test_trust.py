"""Inputs on which a value is easily wrong, and yet called converged."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jempower as jem

THREE = [-1.0, 0.0, 1.0]


def line(step, std, **options):
    return jem.Simulator(step, options.pop("actions", THREE), sensor_std=std, **options)


def is_right(result, exact):
    """The exact values are given to four decimals."""
    return result.converged and abs(result.value - exact) <= result.error + 5e-5


def test_a_point_mass_in_six_dimensions():
    def step(s, u):
        return jnp.concatenate([s[:3] + s[3:] + u, s[3:] + u])

    model = line(step, 1.3223, actions=list(itertools.product([-1.0, 1.0], repeat=3)))
    assert is_right(jem.empowerment(model, np.zeros(6), 3), 3.874)


@pytest.mark.parametrize("horizon", [1, 3])
def test_a_sensor_of_many_pixels(horizon):
    model = line(jnp.add, 0.05, sensor=lambda x: jax.nn.one_hot(jnp.round(x[0]).astype(int), 400))
    assert is_right(jem.empowerment(model, [5.0], horizon), math.log(2 * horizon + 1))


def test_pruning_minds_what_the_sensor_hardly_sees():
    model = line(lambda x, u: jnp.array([x[0] + x[1], x[1] + 0.1 * u]), [0.1, 1e6])
    result = jem.empowerment(model, [0.0, 0.0], 6, budget=16)
    assert abs(result.value - 2.10644) <= result.error
    assert result.status == jem.Status.LOWER_BOUND


def test_rounding_in_substeps():
    model = line(lambda x, u: jax.lax.fori_loop(0, 1000, lambda _, x: x + 1e-4 * u, x), 0.1)
    assert is_right(jem.empowerment(model, [300.0], 2), 0.6529)


def test_outcomes_on_a_threshold():
    model = line(lambda x, u: x + 0.1 * u, 0.03, terminal=lambda x: jnp.abs(x[0]) > 0.9)
    assert is_right(jem.empowerment(model, [0.8], 3), 1.6335)
    # Even in float64, 0.1 + 0.2 exceeds 0.3.
    with pytest.warns(jem.AccuracyWarning, match="on a threshold"):
        jem.empowerment(model.replace(terminal=lambda x: jnp.abs(x[0]) > 0.3), [0.2], 3)


def test_a_threshold_inside_the_step():
    def step(x, u):
        return jnp.where(x + 0.1 * u > 0.9, -5, x + 0.1 * u)

    result = jem.empowerment(line(step, 0.003), [0.8], 2)
    assert is_right(result, math.log(5))
    assert sorted(np.array(THREE)[result.sequences].sum(1)) == [-2, -1, 0, 1, 2]


@pytest.mark.parametrize("wide", [False, True])
def test_whole_numbers_are_not_rounded(wide):
    moves = [[1, 0], [-1, 0], [0, 1], [0, -1]]
    model = line(lambda x, u: (x.astype(int) + u).astype(float), 0.05, actions=moves)
    with jax.enable_x64(wide):
        assert is_right(jem.empowerment(model, [10, -10], 3), math.log(16))


def test_power_sees_through_stopped_gradients():
    model = line(lambda x, u: jax.lax.stop_gradient(x + u), 0.1)
    assert is_right(jem.empowerment(model, [0.0], 2, power=1.0), math.log(201) / 2)


def test_power_linearises_within_the_range_of_the_actions():
    model = line(lambda x, u: x + u**2, 0.1, actions=[0.4, 0.7, 1.0])
    assert is_right(jem.empowerment(model, [0.0], 2, power=1.0), math.log(129) / 2)


def test_power_refuses_or_flags_actions_without_a_slope():
    moves = jnp.array([-1.0, 0.0, 1.0])
    with pytest.raises(TypeError, match="any real action"):
        jem.empowerment(line(lambda x, u: x + moves[u], 0.1, actions=[0, 1, 2]), [0.0], power=1)
    for step in lambda x, u: x + moves[u.astype(int)], lambda x, u: x + u**2:
        with pytest.warns(jem.AccuracyWarning, match="no slope"):
            result = jem.empowerment(line(step, 0.1), [0.0], power=1)
        assert (result.status, np.isnan(result.value)) == (jem.Status.NO_SLOPE, True)


def test_the_gradient_controller_balances_where_doing_nothing_would_fail():
    model = jem.systems.cartpole().replace(terminal=lambda x: jnp.abs(x[1]) > 0.21)
    episode = jem.control.run(model, jem.control.gradient(model, 40), [0, -0.05, 0, 0], 200)
    assert (abs(episode.states[:, 1]) < 0.21).all()


def test_a_step_that_cannot_run_in_float64_inside_float32():
    model = line(lambda x, u: x + u * (1 + jnp.argmax(jnp.array([x[0], 1e9]))), 0.2)
    assert is_right(jem.empowerment(model, [0.0], 2), math.log(5))
