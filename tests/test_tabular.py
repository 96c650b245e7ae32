import math

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from problems import random_world
from scipy import sparse

import jempower as jem
from jempower import TabularMDP
from jempower.quantities import merging


@pytest.mark.filterwarnings("ignore:.*at the ceiling")
@given(st.integers(0, 10**6), st.integers(1, 3))
def test_maps_and_their_sequences_agree_with_brute_force(seed, horizon):
    transitions, sensor = random_world(seed)
    model = TabularMDP(transitions, sensor=sensor)
    plain, kept = (
        jem.empowerment_map(model, None, horizon, distributions=keep) for keep in (False, True)
    )
    for state in range(len(transitions)):
        channel = reference.sequence_channel(transitions, state, horizon, sensor)
        expected = reference.capacity(channel)[0]
        assert abs(plain.value[state] - expected) <= plain.error[state] <= 1e-5
        rows = channel[
            np.ravel_multi_index(kept.sequences[state].T, (model.num_actions,) * horizon)
        ]
        weights = kept.distribution[state].astype(float)
        assert reference.information(rows, weights / weights.sum()) == pytest.approx(
            expected, abs=1e-5
        )
        assert np.sum(weights > 0) == len(np.unique(channel.round(12), axis=0))


@pytest.mark.parametrize("seed", [1, 4, 11])
def test_traced_states_and_tables_agree_with_brute_force(seed):
    transitions, sensor = random_world(seed)
    states = np.arange(len(transitions))
    expected = [
        reference.capacity(reference.sequence_channel(transitions, s, 2, sensor))[0] for s in states
    ]

    def traced(transitions, sensor):
        model = TabularMDP(transitions, sensor=sensor)
        return jax.vmap(lambda state: jem.empowerment(model, state, 2).value)(states)

    assert jax.jit(traced)(transitions, sensor) == pytest.approx(expected, abs=1e-5)


def test_intrinsic_reward_inside_a_scan():
    model = jem.systems.taxi()
    table = jnp.asarray(model.to_dense())

    def step(state, key):
        state = jax.random.choice(key, 500, p=table[state, jax.random.randint(key, (), 0, 6)])
        return state, (state, jem.empowerment(model, state, horizon=3).value)

    start = model.state_at(0, 0, "in the car, bound for R")
    _, (states, rewards) = jax.lax.scan(step, start, jax.random.split(jax.random.key(0), 40))
    assert len(set(states.tolist())) > 5
    assert rewards == pytest.approx(jem.empowerment_map(model, states).value, abs=1e-5)


def test_a_large_world_under_jit_closed_over_or_as_an_argument():
    model, states = (
        jem.systems.grid_world("\n".join(["." * 60] * 60), slip=0.2),
        np.array([0, 70, 1830]),
    )
    expected = jem.empowerment_map(model, states, 2).value
    values = jax.vmap(lambda model, state: jem.empowerment(model, state, 2).value, (None, 0))
    assert values(model, states) == pytest.approx(expected, abs=1e-5)
    assert jax.jit(values)(model, states) == pytest.approx(expected, abs=1e-5)
    assert jax.jit(lambda: jem.empowerment(model, 70, 2).value)() == pytest.approx(expected[1])


def test_traced_faults_give_nan():
    table = np.eye(3)[[[0, 1], [0, 1], [2, 0]]]
    table[2, 0, 2] = 0.5
    values = jax.vmap(lambda t, s: jem.empowerment(TabularMDP(t), s, 2), (None, 0))
    result = jax.jit(values)(table, np.array([0, 2, -1, 3]))
    assert result.value == pytest.approx([math.log(2), np.nan, np.nan, np.nan], nan_ok=True)
    assert result.status.tolist() == [0] + [jem.Status.INVALID_INPUT] * 3


def test_gradient_in_the_table():
    def value(flip):
        chances = jnp.tile(jnp.array([1 - flip, flip]), (2, 2, 1))
        model = TabularMDP.from_successors(np.tile([[0, 1], [1, 0]], (2, 1, 1)), chances)
        return jem.empowerment(model, 0, 1).value

    assert jax.grad(value)(0.1) == pytest.approx(math.log(0.1 / 0.9), abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*at the ceiling")
@pytest.mark.parametrize("horizon", [1, 7, 60, 10**12 + 1])
def test_deterministic_worlds_at_any_horizon(horizon):
    # Two actions on a ring of 701, beside a crowd that falls into two states, which swap.
    ring = (np.arange(701)[:, None] + [-1, 1]) % 701
    model = TabularMDP.from_successors([*ring, [702, 702], [701, 701], *[[701, 702]] * 30])
    expected = np.log([min(horizon + 1, 701)] * 701 + [1, 1] + [2] * 30)
    assert jem.empowerment_map(model, horizon=horizon).value == pytest.approx(expected)


def test_long_sequences_are_real():
    model = jem.systems.grid_world("\n".join(["." * 61] * 61))
    result = jem.empowerment(model, model.state_at(30, 30), horizon=30)
    assert result.value == pytest.approx(math.log(2 * 30**2 + 2 * 30 + 1))
    moves = np.array([(-1, 0), (1, 0), (0, 1), (0, -1), (0, 0)])[result.sequences]
    assert len(np.unique(moves.sum(1), axis=0)) == len(result.distribution) == 1861


def test_a_wide_sparse_channel():
    # 600 actions lead to states that the sensor confuses in pairs.
    pairs = np.kron(np.eye(300), [[0.9, 0.1], [0.5, 0.5]])
    model = TabularMDP.from_successors(
        np.tile(np.arange(600), (600, 1)), sensor=scipy.sparse.coo_array(pairs)
    )
    result = jem.empowerment(model, 0, horizon=1)
    expected = math.log(300) + reference.capacity(pairs[:2, :2])[0]
    assert abs(result.value - expected) <= result.error <= 1e-5


def test_splitting_groups_changes_nothing(monkeypatch):
    model, states = jem.systems.taxi(), np.arange(0, 500, 9)
    whole = jem.empowerment_map(model, states, 2, distributions=True)
    monkeypatch.setattr(merging, "GROUP_ENTRIES", 300)
    split = jem.empowerment_map(model, states, 2, distributions=True)
    assert split.value == pytest.approx(whole.value, abs=1e-5)
    assert (split.sequences == whole.sequences).all()


def test_successor_lists_may_be_ragged_repeated_and_padded():
    dense = [[[0.25, 0.75], [1, 0]], [[0, 1], [0.5, 0.5]]]
    successors = [[[1, 0, 1], [0, -1]], [[1], [0, 1]]]
    chances = [[[0.5, 0.25, 0.25], [1, 0]], [[1], [0.5, 0.5]]]
    assert TabularMDP.from_successors(successors, chances).to_dense().tolist() == dense


def test_a_million_states_are_never_made_dense():
    model = TabularMDP.from_successors((np.arange(10**6)[:, None] + [0, 1, 2]) % 10**6)
    assert jem.empowerment(model, 999_999, horizon=4).value == pytest.approx(math.log(9))


def test_frozen_lake_sums_repeated_successors():
    model = TabularMDP.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    assert model.to_dense()[0, 0, [0, 4]] == pytest.approx([2 / 3, 1 / 3])
    values = jem.empowerment_map(model, horizon=2).value
    assert np.flatnonzero(values == 0).tolist() == [5, 7, 11, 12, 15]
    assert model.layout.drawing == ("S...", ".H.H", "...H", "H..G")


def test_gymnasiums_taxi_and_cliff_end_for_good():
    env = gymnasium.make(next(name for name in gymnasium.registry if name.startswith("Taxi")))
    model = TabularMDP.from_gymnasium(env)
    delivered = env.unwrapped.encode(0, 4, 1, 1)
    assert model.state_at(0, 4, "waiting at G, bound for G") == delivered
    assert jem.empowerment(model, delivered).value == 0
    cliff = TabularMDP.from_gymnasium(gymnasium.make("CliffWalking-v1"))
    assert jem.empowerment(cliff, cliff.state_at(3, 11)).value == 0


GOOD = np.eye(3)[[[0, 1], [1, 2], [2, 0]]]


def spoiled(value):
    table = GOOD.copy()
    table[2, 1, 0] = value
    return TabularMDP(table)


def explosive():
    return TabularMDP(np.random.default_rng(0).dirichlet(np.full(3, 0.3), (3, 30)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spoiled(0.9), "state 2 under action 1 .* sums to 0.9$"),
        (lambda: spoiled(0), "state 2 under action 1 .* sums to 0$"),
        (lambda: spoiled(np.nan), "state 2 under action 1 .* holds nan"),
        (lambda: spoiled(-1), "state 2 under action 1 .* negative"),
        (lambda: TabularMDP(GOOD.transpose(1, 0, 2)), r"transpose\(1, 0, 2\)"),
        (lambda: TabularMDP(GOOD.transpose(0, 2, 1)), r"transpose\(0, 2, 1\)"),
        (lambda: TabularMDP(np.eye(3)[[[0, 0]] * 3].T), "sums to 1 along axis 0"),
        (lambda: TabularMDP(np.eye(3)), r"\[state, action, next state\]"),
        (lambda: TabularMDP(GOOD, sensor=np.eye(2)), "with 3 states"),
        (lambda: TabularMDP(GOOD, sensor=np.ones((3, 2))), "observations of state 0 .* sums to 2"),
        (lambda: TabularMDP.from_successors([[0, 2], [0, 1]]), "state 0 under action 1 include 2"),
        (lambda: TabularMDP.from_successors([[0.5]]), "must be integers"),
        (
            lambda: TabularMDP.from_successors([[[0]]], [[[0.5, 0.5]]]),
            r"differ in length at \[0, 0\]",
        ),
        (lambda: TabularMDP.from_successors([[[0]], []], [[[1]], []]), "same actions"),
        (lambda: TabularMDP.from_gymnasium(gymnasium.make("CartPole-v1")), "no transition table"),
        (lambda: jem.empowerment(TabularMDP(GOOD), 3), "state is 3, .* 0 to 2"),
        (lambda: jem.empowerment(TabularMDP(GOOD), -1), "state is -1"),
        (lambda: jem.empowerment(TabularMDP(GOOD), 1.0), "must be integers"),
        (lambda: jem.empowerment_map(TabularMDP(GOOD), [0, 7]), r"states\[1\] is 7"),
        (lambda: jem.empowerment_map(TabularMDP(GOOD), jem.Grid(x=[0, 1])), "integers"),
        (lambda: jem.empowerment_map(explosive(), horizon=9), "do not fit in memory.* at most 3"),
        (lambda: jem.empowerment(TabularMDP(GOOD), 0, horizon=10**9), "too long to list"),
        (lambda: jax.jit(lambda s: jem.empowerment(TabularMDP(GOOD), s, 30))(0), "outside jit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_sparse_tables_and_channels():
    dense = jem.systems.grid_world("..#\n...", slip=0.2).to_dense()
    model = TabularMDP([sparse.coo_matrix(x) for x in dense.swapaxes(0, 1)])
    assert model.to_dense() == pytest.approx(dense)
    channel = sparse.csr_array(([1, 0.5, 0.5], ([0, 1, 1], [5, 5, 10**9])), shape=(2, 10**9 + 1))
    assert jem.capacity(channel).value == pytest.approx(np.log(1.25), abs=1e-5)
    with pytest.raises(TypeError, match="one matrix for each action"):
        TabularMDP(channel)
