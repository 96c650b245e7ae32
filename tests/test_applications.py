"""Mutual information, hubs and equivalent actions, for tables and simulators."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from problems import random_world

import jempower as jem


def line(actions, **options):
    return jem.Simulator(jnp.add, actions, **{"sensor_std": 0.5, **options})


def gaussian_information(means, weights):
    rows = np.exp(-2 * (np.arange(-9, 9, 0.05) - np.array(means)[:, None]) ** 2)
    return reference.information(rows / rows.sum(1, keepdims=True), np.array(weights))


def test_uniform_inputs_waste_a_channel_with_equal_rows():
    channel = [[1, 0]] * 100 + [[0, 1]]
    assert jem.mutual_information(channel).value == pytest.approx(0.0555, abs=5e-5)
    best = jem.capacity(channel).distribution
    assert jem.mutual_information(channel, distribution=best).value == pytest.approx(math.log(2))


@given(st.integers(0, 10**6))
def test_information_in_tables_agrees_with_brute_force(seed):
    transitions, sensor = random_world(seed)
    model, rng = jem.TabularMDP(transitions, sensor=sensor), np.random.default_rng(seed)
    actions = model.num_actions
    each_step, joint = rng.dirichlet(np.ones(actions)), rng.dirichlet(np.ones(actions**2))
    for distribution, weights in [
        (None, np.ones(actions**2) / actions**2),
        (each_step, np.outer(each_step, each_step).ravel()),
        (joint.reshape(actions, actions), joint),
        (np.eye(actions**2)[-1], np.eye(actions**2)[-1]),
    ]:
        result = jem.mutual_information(model, horizon=2, distribution=distribution)
        channels = (reference.sequence_channel(transitions, s, 2, sensor) for s in result.states)
        assert result.value == pytest.approx(
            [reference.information(c, weights) for c in channels], abs=1e-6
        )


@pytest.mark.parametrize("dims", [1, 5])
@pytest.mark.parametrize("chances", [[0.25, 0.25, 0.5], [0.3, 0, 0.7]])
def test_information_in_simulators(dims, chances):
    moves = np.array([-1.0, 0, 1])
    model = line(np.outer(moves, np.eye(dims)[0]))
    result = jem.mutual_information(model, np.zeros(dims), 2, distribution=chances)
    expected = gaussian_information(
        np.add.outer(moves, moves).ravel(), np.outer(chances, chances).ravel()
    )
    assert result.converged
    assert abs(result.value - expected) <= result.error


def test_information_counts_failure_as_one_outcome():
    model = line([-1.0, 0, 4, 5], terminal=lambda state: state[0] > 3)
    result = jem.mutual_information(model, jem.Grid(x=[0, 9]), 1)
    assert result.value == pytest.approx(
        [gaussian_information([-1, 0, 5, 5], [0.25] * 4), 0], abs=1e-3
    )
    assert result.plot().get_ylabel() == "1-step mutual information (nats)"


def test_the_best_weights_give_the_empowerment():
    model = jem.systems.grid_world(".....")
    best = jem.empowerment(model, 2, 2)
    assert jem.mutual_information(model, 2, 2, distribution=best).value == pytest.approx(
        math.log(5)
    )


def test_taxi_hubs_are_the_subgoals_and_the_centre():
    model = jem.systems.taxi()
    cells = model.layout.cells[jem.hubs(model, jem.empowerment_map(model))]
    before, after = (
        cells[cells[:, 0] == model.layout.panel_index(p), 1:] for p in model.layout.featured
    )
    assert (before.tolist(), after.tolist()) == ([[2, 2], [4, 3]], [[0, 0], [2, 2]])


def test_a_flat_top_is_a_hub_but_a_ledge_and_level_ground_are_not():
    model = jem.systems.grid_world("###.#######\n.........#.\n###.#######")
    result = jem.empowerment_map(model, horizon=1)
    assert jem.hubs(model, result).tolist() == [model.state_at(1, 3)]
    corridor = jem.systems.grid_world(".....")
    assert jem.hubs(corridor, jem.empowerment_map(corridor, horizon=1)).tolist() == [1, 2, 3]


def test_hubs_of_a_simulator_wrap_round_the_turn():
    def step(state, action):
        return state + action * (1.2 + jnp.cos(2 * state) + 0.2 * jnp.cos(state))

    model = jem.Simulator(step, [-0.3, 0.3], sensor_std=0.5, periods=[2 * math.pi])
    result = jem.empowerment_map(model, jem.Grid(x=np.arange(16) * math.pi / 8 - math.pi / 8), 1)
    assert jem.hubs(model, result) == pytest.approx(np.array([[0], [math.pi]]))
    both_ends = jem.empowerment_map(model, jem.Grid.of(model, 17), 1)
    assert abs(jem.hubs(model, both_ends)) == pytest.approx(np.array([[0], [math.pi]]))


@given(st.integers(0, 10**6), st.integers(1, 3))
def test_equivalent_actions_agree_with_brute_force(seed, horizon):
    transitions, sensor = random_world(seed)
    model = jem.TabularMDP(transitions, sensor=sensor)
    futures = reference.sequence_channel(transitions, 0, horizon, sensor).reshape(
        model.num_actions, -1
    )
    groups = {tuple(np.flatnonzero(abs(futures - row).max(1) < 1e-12)) for row in futures}
    assert jem.equivalent_actions(model, 0, horizon) == sorted(map(list, groups))


def test_equivalent_actions_in_the_taxi_and_in_simulators():
    taxi = jem.systems.taxi()
    assert jem.equivalent_actions(taxi, taxi.state_at(2, 2)) == [[0], [1], [2], [3], [4, 5]]
    turning = line(
        [0, 1, 2 * math.pi, 1.001, 20, 30], periods=[2 * math.pi], terminal=lambda s: s[0] > 19
    )
    assert jem.equivalent_actions(turning, [0.0]) == [[0, 2], [1, 3], [4, 5]]
    forgetful = jem.Simulator(lambda s, a: 0.001 * s + a, [0.0, 1.0], sensor_std=0.5)
    assert [jem.equivalent_actions(forgetful, [0.0], h) for h in (1, 2)] == [[[0], [1]], [[0, 1]]]


def test_bad_input():
    model = jem.systems.grid_world("...")
    with pytest.raises(ValueError, match=r"each of the 5 actions, or for each of the 5\^3"):
        jem.mutual_information(model, distribution=[0.5, 0.5])
    with pytest.raises(ValueError, match="sums to 5"):
        jem.mutual_information(model, distribution=np.ones(5))
    with pytest.raises(ValueError, match="all 3 states"):
        jem.hubs(model, jem.empowerment_map(model, [0, 1]))
