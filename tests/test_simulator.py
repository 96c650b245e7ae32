import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jempower as jem
from jempower.quantities import tree

TURN, SMALL = 2 * math.pi, jem.Plan(lattice=(96,))


def drift(state, action):
    return state + action


def line(actions=(-1.0, 0.0, 1.5), **options):
    return jem.Simulator(drift, actions, **{"sensor_std": 0.5, **options})


def close_to(result, means, std, periods=None):
    means = np.reshape(means, (len(means), -1))
    expected = reference.gaussian_capacity(means, std**2 * np.eye(means.shape[1]), periods)
    return result.converged and abs(result.value - expected) <= result.error


def test_sequences_lead_to_distinct_outcomes():
    model = line()
    result = jem.empowerment(model, [0.0], horizon=2)
    ends = model.actions[result.sequences].sum(1)
    assert sorted(ends) == [-2, -1, 0, 0.5, 1.5, 3]
    assert result.distribution.sum() == pytest.approx(1)
    assert close_to(result, ends, 0.5)


def test_tree_matches_a_loop_and_simulates_each_prefix_once():
    calls = []

    def step(state, action):
        jax.debug.callback(lambda _: calls.append(1), state)
        return jnp.sin(state) + action

    actions = np.array([[0.0, 1.0], [0.5, -1.0], [2.0, 0.0]])
    leaves = tree.expand(jem.Simulator(step, actions, sensor_std=1, hold=2), jnp.ones(2), 3).state
    for leaf, sequence in zip(np.asarray(leaves), tree.sequences(3, 3), strict=True):
        state = np.ones(2)
        for action in actions[sequence.repeat(2)]:
            state = np.sin(state) + action
        assert leaf == pytest.approx(state, abs=1e-5)
    jax.effects_barrier()
    assert len(calls) == 2 * (3 + 9 + 27)


@pytest.mark.parametrize("std", [0.1, 0.7, 2.0, 50.0])
def test_angles_wrap_at_any_noise(std):
    actions = np.array([0, 0.3, 2, 3.5, 6.1, TURN, 2 + 3 * TURN])
    result = jem.empowerment(line(actions, sensor_std=std, periods=[TURN]), [3.0], horizon=1)
    assert close_to(result, actions, std, [TURN])


def test_angles_wrap_on_pooled_points():
    actions = np.random.default_rng(0).normal(size=(6, 5)) * [4, 1, 1, 1, 1]
    periods = [TURN, None, None, None, None]
    result = jem.empowerment(line(actions, sensor_std=1.2, periods=periods), np.zeros(5), horizon=1)
    assert close_to(result, actions, 1.2, periods)


def test_a_whole_turn_is_no_choice():
    result = jem.empowerment(line([0, TURN], periods=[TURN]), [1.0], horizon=1)
    assert result.value == pytest.approx(0, abs=1e-6)


def test_sensor_and_noise_for_each_dimension():
    actions = np.array([[0, 0], [1, 50], [2.5, -50.0]])
    sensed = line(actions, sensor=lambda state: state[0], sensor_periods=[3.0])
    assert close_to(jem.empowerment(sensed, [0, 0], 1), actions[:, 0], 0.5, [3.0])
    uneven = line(actions, sensor_std=[0.5, 40])
    assert close_to(jem.empowerment(uneven, [0, 0], 1), actions / [0.5, 40], 1)


def test_failures_are_one_outcome_even_if_they_would_come_back():
    model = line([-1.0, 1.0], sensor_std=0.01, terminal=lambda state: state[0] > 0.5, hold=1)
    result = jem.empowerment(
        model, [0.0], horizon=2
    )  # Ends at -2 or 0, or fails on the first step.
    assert result.value == pytest.approx(math.log(3), abs=1e-3)
    assert result.sequences.tolist() == [[0, 0], [0, 1], [1, 0]]
    assert result.distribution == pytest.approx([1 / 3] * 3, abs=1e-3)
    assert jem.empowerment(model, [0.7], horizon=2).value == 0
    doomed = jem.empowerment(model.replace(actions=[2.0, 3.0]), [0.0], horizon=2)
    assert (doomed.value, doomed.converged, doomed.distribution.tolist()) == (0, True, [1])


def test_a_single_action_at_a_long_horizon():
    result = jem.empowerment(line([1e-3]), [0.0], horizon=5000)
    assert (result.value, result.sequences.shape) == (0, (1, 5000))


def test_divergence_gives_nan_and_a_status_unless_it_is_terminal():
    model = jem.Simulator(lambda s, a: jnp.log(s + a), [-1.0, 1.0], sensor_std=0.5)
    with pytest.warns(jem.AccuracyWarning, match="NaN or infinity"):
        result = jem.empowerment(model, [0.5], horizon=1)
    assert np.isnan(result.value)
    assert (result.status, result.converged) == (jem.Status.DIVERGED, False)
    guarded = model.replace(terminal=lambda s: jnp.isnan(s[0]))
    assert jem.empowerment(guarded, [0.5], horizon=1).value == pytest.approx(math.log(2))


def test_chaos_is_redone_in_float64_and_beyond_that_is_reported():
    def logistic(state, action):
        return (3.95 + action) * state * (1 - state)

    model = jem.Simulator(logistic, [-0.01, 0, 0.01], sensor_std=0.02, hold=20)
    states = np.linspace(0.1, 0.4, 6)[:, None]
    result = jem.empowerment_map(model, states, 2)
    ends = np.broadcast_to(states, (6, 9))
    for action in model.actions[tree.sequences(3, 2).repeat(20, 1).T]:
        ends = logistic(ends, action)
    exact = [reference.gaussian_capacity(x[:, None], [[0.02**2]]) for x in ends]
    assert (abs(result.value - exact) <= result.error).all()
    with pytest.warns(jem.AccuracyWarning, match="chaotic"):
        assert not jem.empowerment_map(model.replace(hold=60), states, 2).converged.any()


def test_a_state_on_a_threshold_is_not_mistaken_for_chaos():
    model = jem.Simulator(lambda s, a: jnp.floor(s) + a, [1.0, 2.0], sensor_std=0.5)
    assert close_to(jem.empowerment(model, [3.0], 2), [5, 6, 7], 0.5)


@pytest.mark.parametrize(
    ("options", "state"),
    [
        (
            {"actions": [[-0.01, 0], [0, 0], [0.01, 0]], "sensor_std": 0.01, "sensor": jnp.diff},
            [1e5, 1e5],
        ),
        ({"actions": [-1e-4, 0, 1e-4], "sensor_std": 1, "hold": 10_000}, [100.0]),
    ],
)
def test_rounding_that_a_sensor_hides_or_that_piles_up_is_measured(options, state):
    result = jax.jit(lambda x: jem.empowerment(line(**options), x, 2, plan=SMALL))(np.array(state))
    assert result.status == jem.Status.PRECISION_LIMIT
    expected = reference.gaussian_capacity(np.arange(5.0)[:, None], [[1]])
    assert 1e-3 < abs(result.value - expected) <= result.error
    assert close_to(jem.empowerment(line(**options), state, 2), np.arange(5.0), 1)


def test_a_new_model_sees_what_its_step_function_reads_now():
    class Plant:
        gain, offsets = 1.0, np.ones(1)

        def step(self, state, action):
            return state + self.gain * action * self.offsets

    plant = Plant()
    for plant.gain, plant.offsets in (1.0, np.ones(1)), (0.5, np.ones(1)), (0.5, np.full(1, 0.5)):
        result = jem.empowerment(jem.Simulator(plant.step, [0.0, 2.0], sensor_std=0.5), [0.0], 1)
        assert close_to(result, [0, 2 * plant.gain * plant.offsets[0]], 0.5)


def test_gradient_where_the_step_is_undefined_after_failing():
    model = jem.Simulator(
        lambda s, a: s + a * jnp.sqrt(s), [-1.0, 0, 1], sensor_std=0.5, terminal=lambda s: s[0] < 0
    )
    with jax.enable_x64():
        ends = jem.empowerment_map(model, [[0.49], [0.51]], 2, tol=1e-6).value
    slope = jax.grad(lambda s: jem.empowerment(model, s, 2).value)(jnp.array([0.5]))
    assert slope[0] == pytest.approx((ends[1] - ends[0]) / 0.02, abs=0.01)


def test_traced_faults_give_nan():
    def value(std, state):
        return jem.empowerment(line(sensor_std=std), state, horizon=1)

    results = jax.jit(jax.vmap(value))(
        jnp.array([0.5, 0, -1, 0.5]), jnp.array([[0], [0], [0], [np.nan]])
    )
    assert results.status.tolist() == [0] + [jem.Status.INVALID_INPUT] * 3
    assert np.isnan(results.value).tolist() == [False, True, True, True]


def test_gradients_in_params_noise_and_closures():
    def exact(gain):
        return reference.gaussian_capacity(gain * np.array([[-1.0], [0], [1.5]]), [[0.25]])

    def by_params(gain, std):
        model = jem.Simulator(lambda s, a, p: s + p * a, [-1, 0, 1.5], sensor_std=std, params=gain)
        return jem.empowerment(model, [0.0], 1).value

    def by_closure(gain):
        model = jem.Simulator(lambda s, a: s + gain * a, [-1, 0, 1.5], sensor_std=0.5)
        return jem.empowerment(model, [0.0], 1).value

    slope = (exact(1.01) - exact(0.99)) / 0.02
    assert jax.grad(by_params, (0, 1))(1.0, 0.5) == pytest.approx((slope, -2 * slope), abs=0.01)
    assert jax.grad(by_closure)(1.0) == pytest.approx(slope, abs=0.01)


@pytest.mark.parametrize(("actions", "horizon"), [(2, 2), (3, 5), (70, 2)])
def test_a_tree_of_any_size_ends_where_its_sequences_do(actions, horizon):
    pushes = np.linspace(-1, 1, actions)
    model = jem.Simulator(
        lambda s, a: jnp.sin(2 * s[::-1]) + a, pushes, sensor_std=0.1, terminal=lambda s: s[0] > 1.5
    )
    found, ends, failed = tree.expand(model, jnp.array([0.3, -0.2]), horizon), [[0.3, -0.2]], False
    for push in pushes[tree.sequences(actions, horizon).T]:
        ends = np.sin(2 * np.array(ends)[:, ::-1]) + push[:, None]
        failed |= ends[:, 0] > 1.5
    assert (found.failed == failed).all()
    assert found.state[~failed] == pytest.approx(ends[~failed], abs=1e-5)


def test_a_network_as_the_step_function():
    class Network(eqx.Module):
        mlp: eqx.nn.MLP

        def __call__(self, state, action):
            return state + 20 * self.mlp(jnp.append(state, action))

    network = Network(eqx.nn.MLP(2, 1, 8, 1, key=jax.random.key(0)))
    ends = [
        network(network(jnp.ones(1), a), b) for a, b in itertools.product([-1.0, 1.0], repeat=2)
    ]
    model = jem.Simulator(network, [-1.0, 1.0], sensor_std=0.5)
    assert close_to(jem.empowerment(model, [1.0], 2), ends, 0.5)


def test_a_model_keeps_its_own_copy_of_arrays():
    actions = np.array([0.0, 1.0])
    model = line(actions)
    actions[1] = 0
    assert model.actions.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: line(sensor_std=0), "sensor_std must be positive"),
        (lambda: line(sensor_std=[0.1, -1]), "sensor_std must be positive"),
        (lambda: line(sensor_std=np.nan), "sensor_std must be positive"),
        (lambda: line([]), "one entry for each action"),
        (lambda: line([0, np.nan]), r"actions\[1\] is nan"),
        (lambda: line(params={"mass": np.nan}), "mass.*NaN"),
        (lambda: line(periods=TURN), "one entry for each dimension"),
        (lambda: line(periods=[TURN], names=["x", "y"]), "one entry for each dimension"),
        (lambda: line(hold=0), "hold must be at least 1"),
        (lambda: line(sensor_periods=[1]), "needs a sensor"),
        (lambda: jem.empowerment(line(periods=[TURN]), [0, 0]), r"length 1, got shape \(2,\)"),
        (lambda: jem.empowerment(line(), [[0], [1]]), "empowerment_map"),
        (lambda: jem.empowerment(line(), [np.nan]), r"state\[0\] is nan"),
        (lambda: jem.empowerment(line(), [0], horizon=0), "horizon must be at least 1"),
        (lambda: jem.empowerment(line(), [0], horizon=2.5), "horizon must be an integer"),
        (lambda: jem.empowerment(line(), [0], horizon=20), "3,486,784,401 .* at most 7, .* hold="),
        (lambda: jem.empowerment(line(), [0], horizon=10**9), "about 10"),
        (lambda: jem.empowerment(line([[0, 1]]), [0]), r"shape \(1,\), got shape \(2,\)"),
        (lambda: jem.empowerment(line(terminal=lambda s: s), [0]), "terminal must return one bool"),
        (
            lambda: jem.empowerment(line(sensor=sum, sensor_std=[1, 1]), [0, 0]),
            "sensor's 1 outputs",
        ),
        (lambda: jem.empowerment(jem.systems.pendulum, [0, 0]), "call it first"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
