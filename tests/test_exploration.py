"""Gains, counts, explorers and `jempower explore`."""

import math
from decimal import Decimal

import gymnasium
import jax
import matplotlib.image
import numpy as np
import problems
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special

import jempower as jem
from jempower import exploration
from jempower.models import estimates
from jempower.systems.pendulum import swing_up_cost

CHAIN = jem.systems.chain(10)


def exact_gains(counts, outcome):
    """The paper's three definitions, in 28 digits."""
    if not sum(counts):
        return 0, 0, 0
    old = [Decimal(c) / sum(counts) for c in counts]
    new = [Decimal(c + (k == outcome)) / (sum(counts) + 1) for k, c in enumerate(counts)]
    pairs = list(zip(old, new, strict=True))
    return (
        sum(abs(q - p) for p, q in pairs),
        abs(sum(q * q.ln() for q in new if q) - sum(p * p.ln() for p in old if p)),
        sum(q * (q / p).ln() for p, q in pairs if p),
    )


@given(
    st.lists(st.integers(0, 5) | st.integers(0, 10**9), min_size=4, max_size=4), st.integers(0, 3)
)
def test_gains_are_the_papers(counts, outcome):
    gains = exploration.probability_change, exploration.entropy_change, exploration.kl_change
    rooms = 0, 1e-5 / (1 + sum(counts)), 0
    for gain, exact, room in zip(gains, exact_gains(counts, outcome), rooms, strict=True):
        assert gain(counts, outcome) == pytest.approx(float(exact), rel=1e-3, abs=room + 1e-26)


@pytest.mark.parametrize("noisy", [1.0, 0.3])
@pytest.mark.parametrize("counts", [[0, 0, 0], [1, 0, 0], [0, 6, 0], [2, 1, 0], [40, 25, 3]])
def test_information_gain_is_the_mutual_information(counts, noisy):
    counts, prior = np.array(counts), np.full(3, 1 / 3)

    def log_beta(x):
        return special.gammaln(x).sum() - special.gammaln(x.sum())

    rows = np.vstack([np.eye(3), np.random.default_rng(0).dirichlet(counts + prior, 400_000)])
    evidence = noisy * np.exp(log_beta(counts + prior) - log_beta(prior))
    weights = np.append(
        (1 - noisy) / 3 * (counts == counts.sum()), np.full(400_000, evidence / 400_000)
    )
    weights /= weights.sum()
    exact = special.entr(weights @ rows).sum() - weights @ special.entr(rows).sum(1)
    assert exploration.information_gain(counts, noisy=noisy) == pytest.approx(exact, rel=0.01)


def test_chain():
    table = jem.systems.chain(100).to_dense()
    assert special.entr(table).sum() == pytest.approx(460.517019)
    assert (table[5, :-1, 5] == 1).all()
    assert table[5, -1, 6] == 1


@pytest.mark.parametrize("gain", ["probability", "entropy", "kl"])
def test_rdia_in_your_own_loop_is_the_papers_q_learning(gain):
    env, explorer = gymnasium.make("FrozenLake-v1"), exploration.rdia(16, 4, gain=gain)
    counts, q, which = (
        np.zeros((16, 4, 16), int),
        np.zeros((16, 4)),
        ["probability", "entropy", "kl"].index(gain),
    )
    memory, greedy = explorer.init(1), []
    for episode in range(25):
        state, done = env.reset(seed=episode)[0], False
        memory, decision = explorer.step(explorer.restart(memory), state)
        while not done:
            action = int(decision.index)
            greedy.append(q[state, action] >= q[state].max() - 1e-6)
            after, _, *ends, _ = env.step(action)
            reward = float(exact_gains(counts[state, action].tolist(), after)[which])
            q[state, action] += 0.5 * (reward + 0.9 * q[after].max() - q[state, action])
            counts[state, action, after] += 1
            memory, decision = explorer.step(memory, after)
            state, done = after, any(ends)
    assert (explorer.counts(memory).toarray() == counts.reshape(64, 16)).all()
    assert memory.own.q == pytest.approx(q.ravel(), abs=1e-5)
    assert 0.85 < np.mean(greedy) < 1


def test_counts_stay_exact_past_float32_and_never_wrap():
    explorer = exploration.random(1, 1)
    memory = explorer.step(explorer.step(explorer.init(), 0)[0], 0)[0]
    for start, end in (2**24, 2**24 + 3), (4 * 10**9, 4 * 10**9 + 3), (2**32 - 2, 2**32 - 1):
        counts = memory.counts
        counts = counts._replace(
            totals=counts.totals.at[0].set(np.uint32(start)),
            counts=counts.counts.at[1].set(np.uint32(start)),
        )
        memory = memory._replace(counts=counts)
        for _ in range(3):
            memory = explorer.step(memory, 0)[0]
        assert explorer.counts(memory).toarray().tolist() == [[end]]


def test_seeds_in_one_compiled_call_and_a_full_store():
    explorer = exploration.planner(60, 2, capacity=1)

    def walk(key):
        def step(memory, state):
            return explorer.step(memory, state)[0], None

        return jax.lax.scan(step, explorer.init(key), jax.random.randint(key, (3501,), 0, 60))[0]

    memories = jax.jit(jax.vmap(walk))(jax.random.split(jax.random.key(0), 2))
    assert memories.time.tolist() == [3500, 3500]
    with pytest.raises(ValueError, match="larger capacity"):
        explorer.counts(jax.tree.map(lambda x: x[0], memories))


def test_table_1():
    for make, paper in (exploration.random, 1.07), (exploration.rdia, 0.35):
        result = exploration.run(CHAIN, make(10, 10), 2**18, seeds=32, checkpoints=[1])
        assert result.curves["distance"][:, 0] == pytest.approx(204.93, abs=0.01)
        assert result.curves["distance"][:, 1].mean() == pytest.approx(paper, rel=0.15)
        assert (result.visits.sum(1) == 2**18).all()


def test_the_planner_beats_table_2():
    result = exploration.run(
        jem.systems.chain(100), exploration.planner(100, 100), 625_000, checkpoints=[275_000]
    )
    assert (result.curves["entropy"] > [170, 370]).all()


def test_runs_do_not_depend_on_checkpoints_or_on_other_seeds():
    world = jem.TabularMDP(problems.random_table(np.random.default_rng(0), (10, 10, 10), 5))
    explorer = exploration.rdia(10, 10, randomness=0.5)
    one = exploration.run(world, explorer, 200_000, checkpoints=[], episode_steps=7, start=3)
    many = exploration.run(world, explorer, 200_000, seeds=3, episode_steps=7, start=3)
    assert (one.learned[0] != many.learned[0]).nnz == 0
    assert (many.learned[0] != many.learned[1]).nnz > 0
    assert one.visits[0, 3] > 200_000 / 7
    assert one.model(corrected=False).to_dense() == pytest.approx(world.to_dense(), abs=0.1)
    assert one.curves["total_variation"][0, 0] < 0.03


@pytest.mark.parametrize(("samples", "invented"), [(1, 4.1), (10, 2.4), (100, 0.6)])
def test_few_samples_invent_no_empowerment(samples, invented):
    counts = np.random.default_rng(0).multinomial(samples, jem.systems.chain(100).to_dense())
    counts[50] = 0
    raw, corrected = (
        jem.TabularMDP(estimates.table(sparse.csr_array(counts.reshape(-1, 100)), c))
        for c in (False, True)
    )
    assert jem.empowerment(raw, 99, 1).value == pytest.approx(invented, abs=0.15)
    assert jem.empowerment(corrected, 99, 1).value < 0.02
    assert (corrected.to_dense()[50, :, 50] == 1).all()
    if samples > 1:
        assert jem.empowerment(corrected, 7, 1).value == pytest.approx(math.log(2), abs=1e-4)


def test_a_learned_map_converges():
    world = jem.systems.grid_world("...\n.#.\n...", slip=0.2)
    true, errors = jem.empowerment_map(world, horizon=2).value, []
    for result in exploration.stream(
        world, exploration.random(8, 5), 10**6, checkpoints=[1e2, 1e4]
    ):
        errors.append(np.abs(jem.empowerment_map(result.model(), horizon=2).value - true).mean())
    assert errors[0] > 3 * errors[1] > 9 * errors[2]
    assert result.model().layout is not None
    assert len(result.plot()) == 4


def test_the_empowered_explorer_tries_everything_and_settles_where_it_has_control():
    # Two dice, in which the actions change nothing, lead to a room where they choose the state.
    table = np.zeros((6, 4, 6))
    table[:2, :, :3], table[2:, :, 2:] = 1 / 3, np.eye(4)
    table[5, 3] = np.eye(6)[0]
    result = exploration.run(jem.TabularMDP(table), exploration.empowered(6, 4), 20_000)
    assert (result.learned[0].sum(1) > 0).all()
    assert result.visits[0, :2].sum() < 0.02 * 20_000


def test_rmax_learns_to_reach_a_goal():
    line = jem.Simulator(
        lambda x, u: (x + u).clip(0.5, 9.5), [-1.0, 0.0, 1.0], sensor_std=1, region=[(0, 10)]
    )

    def cost(x):
        return abs(x[0] - 7.5)

    result = exploration.run(
        line, exploration.rmax(line, cost, 10), 300, start=[0.5], episode_steps=50, cost=cost
    )
    assert result.curves["cost"][0, -1] == 21
    assert len(np.unique(result.states)) == 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: exploration.rdia(3, 3, gain="luck"), "gain must be one of"),
        (lambda: exploration.rdia(3, 3, discount=1), "discount must lie"),
        (lambda: exploration.entropy_change([1, 0.5], 0), "whole numbers"),
        (lambda: exploration.kl_change([1, 2], 2), "outcome must be below 2"),
        (lambda: exploration.run(CHAIN, exploration.random(9, 10), 5), "is for 9 states"),
        (lambda: exploration.run(CHAIN, exploration.random(10, 10), 2**40), "up to 4,294,967,294"),
        (lambda: exploration.empowered(5000, 4), "dense tables"),
        (lambda: exploration.rmax(jem.systems.acrobot(), swing_up_cost), "range in region="),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_command(command):
    code, _, err = command(
        "explore chain --steps 1e4 --seeds 2 --explorer random,RDIA --plot c.png"
    )
    assert (code, err) == (0, "")
    assert matplotlib.image.imread("c.png").std() > 0.05
    data = xarray.load_dataset("chain-exploration.nc", group="rdia")
    assert (data.format_version, data.complete, data.counts[:, 4].sum()) == (1, 1, 20_000)
    assert "does not apply here" in command("explore taxi --explorer rmax")[2]


def test_an_interrupted_run_keeps_its_results(command, monkeypatch):
    scores = estimates.scores

    def interrupting(counts, truth):
        if counts.sum() > 500:
            raise KeyboardInterrupt
        return scores(counts, truth)

    monkeypatch.setattr(estimates, "scores", interrupting)
    with pytest.warns(jem.AccuracyWarning, match="end at step 400"):
        result = exploration.run(CHAIN, exploration.random(10, 10), 900, checkpoints=[100, 400])
    assert (result.complete, result.visits.sum()) == (False, 400)
    code, _, err = command("explore chain --seeds 1")
    data = xarray.load_dataset("chain-exploration.nc", group="random")
    assert (code, data.complete) == (130, 0)
    assert f"kept random to step {int(data.steps[-1])}" in err


def test_the_planner_learns_an_episodic_world():
    env, explorer = gymnasium.make("FrozenLake-v1", is_slippery=False), exploration.planner(16, 4)
    memory, state = explorer.init(0), env.reset(seed=0)[0]
    for _ in range(400):
        memory, decision = explorer.step(memory, state)
        state, _, *ends, _ = env.step(int(decision.index))
        if any(ends):
            memory, state = explorer.restart(explorer.step(memory, state)[0]), env.reset()[0]
    assert (explorer.counts(memory).sum(1) > 0).sum() == 44


def test_falls_are_recorded_and_priced():
    world = jem.Simulator(
        lambda x, u: x + u,
        [-1, 1],
        sensor_std=1,
        terminal=lambda x: abs(x[0]) > 2.5,
        region=[(-3.5, 3.5)],
    )

    def cost(x):
        return 10.0 * (abs(x[0]) > 2.5)

    with jax.enable_x64():
        result = exploration.run(world, exploration.rmax(world, cost, 7), 60, start=[0], cost=cost)
        empowered = exploration.empowered(3, 2)
        assert empowered.step(empowered.init(), 0)[1].score == pytest.approx(math.log(2))
    assert result.curves["cost"][0, 0] == 10 * np.sum(abs(result.states) == 3) > 0
