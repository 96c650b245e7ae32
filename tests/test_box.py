"""Continuous actions in a box, costs, channels, and the information of given weights."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import problems
import pytest
import reference

import jempower as jem

LINE = jem.Simulator(lambda x, u: x + u, jem.Box(-1, 1), sensor_std=1.0)


@pytest.mark.parametrize(("peak", "truth"), [(1, 0.33683), (3, 0.88136), (10, 1.75835)])
def test_one_input_with_a_peak_limit(peak, truth):
    found = jem.empowerment(LINE.replace(actions=jem.Box(-peak, peak)), [0.0], 1)
    assert found.converged
    assert found.value == pytest.approx(truth, abs=min(float(found.error) + 1e-5, 1e-3))
    ends = found.sequences[:, :1].astype(float)
    assert abs(ends).max() == peak
    assert jem.mutual_information(
        ends, covariances=[[1]], distribution=found.distribution
    ).value == pytest.approx(truth, abs=2e-3)


def test_the_pendulum_through_the_command(command):
    assert command("map pendulum --box --axis angle=0:pi:2 --axis speed=0")[0] == 0
    found = jem.load_map("pendulum.nc")
    assert found.value == pytest.approx([3.8327, 3.2160], abs=1e-3)
    assert found.converged.all()
    assert found.settings["box"]


def test_a_step_without_gradients_and_a_cliff():
    stairs = jem.Simulator(
        lambda x, u: x + jnp.round(u),
        jem.Box(-2, 2),
        sensor_std=0.05,
        terminal=lambda x: x[0] > 2.5,
    )
    assert jem.empowerment(stairs, [0.0], 2).value == pytest.approx(math.log(8), abs=1e-3)


def test_six_inputs_beat_their_corners():
    mixing = np.random.default_rng(0).normal(size=(2, 6)) * [1, 0.1, 0.05, 0.03, 0.02, 0.01]
    model = jem.Simulator(lambda x, u: x + mixing @ u, jem.Box([-1] * 6, 1), sensor_std=0.2)
    first, second = (jem.empowerment(model, [0.0, 0.0], 3, key=key) for key in (0, 1))
    sums = np.array(list(itertools.product([-3, -1, 1, 3], repeat=6))) @ mixing.T
    assert first.value > jem.gaussian_mixture_capacity(sums, 0.04 * np.eye(2)).value + 0.01
    assert abs(first.value - second.value) <= max(first.error, second.error)
    assert first.sequences.shape[1:] == (3, 6)


def test_noise_gives_a_lower_bound():
    found = jem.empowerment(
        LINE.replace(actions=jem.Box(-3, 3), sensor_std=0.6, process_std=0.8), [0.0], 1
    )
    assert found.status == jem.Status.LOWER_BOUND
    assert found.value == pytest.approx(0.88136, abs=0.01)


def test_gradients_and_an_agent(first_plan):
    model = jem.Simulator(lambda x, u: x + u * jnp.exp(-(x**2)), jem.Box(-1, 1), sensor_std=0.3)
    slope = jax.grad(lambda x: jem.empowerment(model, x, 1).value)(np.array([0.5]))
    ends = jem.empowerment_map(model, [[0.45], [0.55]], 1).value
    assert slope[0] == pytest.approx(np.diff(ends)[0] / 0.1, abs=0.03)
    decision = jem.control.greedy(model, 1).step(jax.random.key(0), [0.4])[1]
    assert (decision.index, float(decision.action)) == (-1, pytest.approx(-0.47, abs=0.13))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jem.Box(1, 0), "low <= high"),
        (lambda: jem.Box([0, 0], [1, 1, 1]), "vectors of one length"),
        (lambda: jem.empowerment(LINE, [0], budget=4), "no plan and no budget"),
        (lambda: jem.mutual_information(LINE, [0]), "needs a list of actions"),
        (lambda: jem.equivalent_actions(LINE, [0]), "needs a list of actions"),
        (lambda: jem.capacity(np.eye(2), cost=[1, 2], max_cost=0.5), "cheapest action costs 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_capacity_under_a_cost():
    def entropy(p):
        return -p * math.log(p) - (1 - p) * math.log(1 - p)

    flips = np.array([[0.9, 0.1], [0.1, 0.9]])
    for limit in 0, 0.01, 0.2, 0.7:
        found = jem.capacity(flips, cost=[0, 1], max_cost=limit)
        assert found.value == pytest.approx(
            entropy(0.1 + 0.8 * min(limit, 0.5)) - entropy(0.1), abs=1e-5
        )
        assert found.distribution[1] <= limit + 1e-6
    slope = jax.grad(lambda x: jem.capacity(flips, cost=np.arange(2), max_cost=x).value)(0.2)
    assert slope == pytest.approx(0.8 * math.log(0.74 / 0.26), abs=0.02)
    inputs, outputs = np.linspace(-8, 8, 65), np.linspace(-13, 13, 105)
    rows = np.exp(-0.5 * (inputs[:, None] - outputs) ** 2)
    found = jem.capacity(rows / rows.sum(1, keepdims=True), cost=inputs**2, max_cost=3, tol=1e-4)
    assert found.value == pytest.approx(math.log(4) / 2, abs=2e-4)


def test_channels():
    table, sensor = problems.tiny_table(1, 4, 2)
    found = jem.channel(jem.TabularMDP(table, sensor=sensor), 0, 2)
    assert found.probabilities == pytest.approx(reference.sequence_channel(table, 0, 2, sensor))
    assert jem.mutual_information(found).value == pytest.approx(
        reference.information(found.probabilities, np.full(4, 0.25)), abs=1e-6
    )
    walk = LINE.replace(actions=[-1.0, 1.0])
    assert jem.channel(walk, [0.5], 2).means[:, 0].tolist() == [-1.5, 0.5, 0.5, 2.5]
    drawn = jem.channel(walk.replace(process_std=2.0), [0.5], 2, samples=4000).samples
    assert np.std(drawn, 1) == pytest.approx(3, rel=0.05)
    counter = jem.Environment(lambda key, x, u: x + u, [0, 1], terminal=lambda x: x > 1)
    found = jem.channel(counter, 0, 3)
    assert found.probabilities.sum(0).tolist() in ([4, 1, 3], [4, 3, 1])
    assert jem.capacity(found).value == pytest.approx(math.log(3), abs=1e-5)


@pytest.mark.parametrize("kind", ["table", "simulator"])
def test_information_under_jit_and_for_each_state(kind, first_plan):
    model, states = jem.TabularMDP(problems.tiny_table(0, 3, 2)[0]), np.arange(3)
    if kind == "simulator":
        model, states = (
            LINE.replace(step=lambda x, u: x * u, actions=[-1.0, 0.5]),
            np.array([[1.0], [2], [3]]),
        )
    weights = np.random.default_rng(0).dirichlet(np.ones(4), 3)

    def value(states, weights):
        return jem.mutual_information(model, states, 2, distribution=weights).value

    expected = [float(value(*pair)) for pair in zip(states, weights, strict=True)]
    assert value(states, weights) == pytest.approx(expected, abs=1e-5)
    assert np.array(jax.jit(value)(states, weights)) == pytest.approx(expected, abs=1e-3)
    move = 0.01 * np.array([1, -1, 0, 0])
    change = value(states[1], weights[1] + move) - value(states[1], weights[1] - move)
    assert jax.grad(value, 1)(states[1], weights[1]) @ move == pytest.approx(change / 2, abs=1e-4)


def test_greedy_weighs_several_models():
    def model(centre):
        return jem.Simulator(
            lambda x, u: x + 0.3 * u * jnp.exp(-((x - centre) ** 2)), [-1.0, 1.0], sensor_std=0.3
        )

    agent = jem.control.greedy([model(-0.5), model(0.5)], 1, weights=[0.2, 1])
    decision = agent.step(agent.init(), [0.0])[1]
    values = [jem.empowerment(model(c), [0.3 * math.exp(-0.25)], 1).value for c in (-0.5, 0.5)]
    assert (decision.action, decision.score) == (
        1,
        pytest.approx(0.2 * values[0] + values[1], abs=0.01),
    )
