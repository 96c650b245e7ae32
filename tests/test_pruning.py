"""Long horizons under a budget of prefixes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jempower as jem

PENDULUM = jem.systems.pendulum(sensor_std=0.3)


def test_the_value_is_that_of_the_listed_sequences_and_near_the_whole():
    result = jem.empowerment(PENDULUM, [0.5, 1.0], 4, budget=25)
    assert result.status == jem.Status.LOWER_BOUND
    assert not result.converged

    def end(sequence):
        step = lambda x, u: (PENDULUM.step(x, u), None)  # noqa: E731
        return jax.lax.scan(step, jnp.array([0.5, 1.0]), sequence)[0]

    def exact(sequences):
        ends = jax.vmap(end)(PENDULUM.actions[sequences])
        return reference.gaussian_capacity(ends, 0.09 * np.eye(2), PENDULUM.periods)

    assert abs(result.value - exact(result.sequences)) <= result.error
    assert 0.98 < result.value / exact(jem.quantities.tree.sequences(5, 4)) < 1


def walk(**options):
    return jem.Simulator(lambda x, u: x + u, [-1.0, 0.0, 1.0], sensor_std=0.05, **options)


def test_statuses_in_a_map():
    model, states = walk(terminal=lambda x: abs(x[0]) > 6.5), [[0.0], [100.0]]
    with pytest.raises(jem.TooLargeError, match="budget="):
        jem.empowerment_map(model, states, 30)
    # Only repeats are dropped, so nothing is lost: 13 places and failure.
    whole = jem.empowerment_map(model, states, 30, budget=14, distributions=True)
    assert whole.converged.all()
    assert whole.value == pytest.approx([math.log(14), 0], abs=1e-3)
    assert whole.sequences.shape == (2, 42, 30)
    with pytest.warns(jem.AccuracyWarning, match="1 of 2 states have a value that the budget caps"):
        capped = jem.empowerment_map(model, states, 30, budget=3)
    assert capped.status.tolist() == [jem.Status.BUDGET_LIMIT, jem.Status.CONVERGED]
    assert (capped.settings["budget"], "1 lower bounds" in repr(capped)) == (3, True)


def test_process_noise_and_gradients(first_plan):
    def value(std):
        return jem.empowerment(
            walk(process_std=std), [0.0], 12, tol=1e-3, budget=25, plan=jem.Plan(lattice=(48,))
        ).value

    def exact(std):
        return reference.gaussian_capacity(
            np.arange(-12.0, 13)[:, None], np.array([[0.0025 + 12 * std**2]])
        )

    found, slope = jax.value_and_grad(value)(0.3)
    assert found == pytest.approx(exact(0.3), abs=1e-3)
    assert slope == pytest.approx((exact(0.305) - exact(0.295)) / 0.01, abs=0.01)


def test_noisy_tables():
    taxi = jem.systems.taxi()
    whole, result = (jem.empowerment(taxi, 252, 5, budget=budget) for budget in (None, 128))
    assert result.status == jem.Status.LOWER_BOUND
    assert 0.98 * whole.value < result.value <= whole.value + whole.error
    dense, rows = taxi.to_dense(), np.eye(500)[[252] * len(result.sequences)]
    for actions in result.sequences.T:
        rows = np.array([row @ dense[:, action] for row, action in zip(rows, actions, strict=True)])
    assert reference.information(rows, result.distribution) == pytest.approx(result.value, abs=1e-5)
    with pytest.warns(jem.AccuracyWarning, match="budget caps"):
        assert jem.empowerment(taxi, 252, 40, budget=4).value < math.log(24)
    assert jem.empowerment(taxi, 252, 3, budget=36).converged


def test_a_prefix_that_diverges_is_kept_and_reported():
    def step(x, u):
        return x + u + 0 * jnp.sqrt(2.5 - x)

    model = jem.Simulator(step, [-1.0, 0.0, 1.0], sensor_std=0.05, sensor=lambda x: x)
    with pytest.warns(jem.AccuracyWarning, match="NaN or infinity"):
        assert np.isnan(jem.empowerment(model, [0.0], 8, budget=3).value)


def test_equal_means_with_unequal_noise_are_not_repeats():
    model = jem.Simulator(lambda x, u: u * x, [0.1, 4.0], sensor_std=0.1, process_std=0.3)
    assert jem.quantities.pruning.expand(model, jnp.zeros(1), 4, 2, True)[2] > 0.01
