"""The closed loop, and the other quantities of tables."""

import itertools
import math

import numpy as np
import problems
import pytest
import reference

import jempower as jem
from jempower.quantities import ClosedLoop, Cumulative, Effective


def closed(model, state=0, **options):
    return jem.empowerment(model, state, quantity=ClosedLoop(**options))


@pytest.mark.parametrize("span", [{"horizon": 2}, {"discount": 0.8}], ids=str)
def test_tiny_tables_meet_brute_force(span):
    for seed in range(6):
        table, sensor = problems.tiny_table(seed, 3, 2)
        found = closed(jem.TabularMDP(table, sensor=sensor), **span)
        truth = reference.closed_loop(table, sensor, **span)
        assert truth - 1e-3 < found.value < truth + 2e-5
        rows = [
            reference.policy_row(table, sensor, x, span.get("discount")) for x in found.policies
        ]
        assert found.outcomes == pytest.approx(np.array(rows), abs=1e-5)
        assert reference.information(found.outcomes, found.distribution) == pytest.approx(
            found.value, abs=1e-4
        )


def test_it_equals_the_open_loop_without_noise_and_beats_it_with():
    certain = jem.systems.grid_world(problems.TWO_ROOMS)
    found = jem.empowerment_map(certain, quantity=ClosedLoop(horizon=4))
    assert found.converged.all()
    assert found.value == pytest.approx(jem.empowerment_map(certain, horizon=4).value)
    assert closed(certain, horizon=2).outcomes.sum(1) == pytest.approx(1)
    slippery = jem.systems.grid_world(np.zeros((9, 9)), slip=0.2)
    for horizon, least in (2, 1.76486), (3, 2.29439):
        found = closed(slippery, 40, horizon=horizon)
        assert found.status == jem.Status.LOWER_BOUND
        assert found.value > least - 2e-3 > jem.empowerment(slippery, 40, horizon).value


def test_a_bound_closes_for_absorbing_states():
    model = jem.TabularMDP.from_successors([[1, 2, 3], [1] * 3, [2] * 3, [3] * 3])
    found = closed(model, discount=0.7)
    assert found.converged
    assert found.value == pytest.approx(0.7 * math.log(3), abs=float(found.error))
    assert len(found.plot().get_yticklabels()) == 3


def test_paths_and_the_search_agree_and_the_skills_are_real():
    model = jem.systems.grid_world(problems.TWO_ROOMS)
    paths = closed(model, discount=0.9)
    searched = closed(model.replace(sensor=np.arange(model.num_states)), discount=0.9)
    assert paths.value == pytest.approx(searched.value, abs=3e-3)
    rows = [reference.policy_row(model.to_dense(), None, x, 0.9) for x in paths.policies]
    assert paths.outcomes == pytest.approx(np.array(rows), abs=1e-6)
    assert reference.information(paths.outcomes, paths.distribution) == pytest.approx(
        paths.value, abs=1e-4
    )
    assert len(paths.plot(count=2)) == 2


@pytest.mark.parametrize("weight", [1.0, 0.05, 0.0])
def test_cumulative_matches_plain_value_iteration(weight):
    table, rewards = problems.tiny_table(1, 5, 3)[0], np.random.default_rng(0).normal(size=(5, 3))
    quantity = Cumulative(0.8, rewards, weight)
    found = jem.empowerment_map(jem.TabularMDP(table), quantity=quantity)
    assert found.converged.all()
    assert (
        abs(found.value - reference.cumulative(table, rewards, 0.8, weight)) <= found.error + 1e-6
    ).all()


def test_cumulative_at_discount_0_and_its_agent():
    taxi = jem.systems.taxi()
    found = jem.empowerment_map(taxi, quantity=Cumulative(0))
    assert found.value == pytest.approx(jem.empowerment_map(taxi, horizon=1).value, abs=1e-4)
    hall = jem.systems.grid_world("......")
    agent = jem.control.follow(hall, Cumulative(0.9, np.eye(6)[5], 0.01))
    assert jem.control.run(hall, agent, 0, 8).states.tolist() == [0, 1, 2, 3, 4, 5, 5, 5, 5]


def test_effective_matches_its_series():
    table, sensor = problems.tiny_table(3, 5, 3)
    policy = np.random.default_rng(0).dirichlet(np.ones(3), 5)
    chain = np.einsum("sa,san->sn", policy, table)
    later = sum(0.1 * 0.9**k * np.linalg.matrix_power(chain, k) for k in range(300))
    expected = [reference.information(table[s] @ later @ sensor, policy[s]) for s in range(5)]
    found = jem.empowerment_map(jem.TabularMDP(table, sensor=sensor), quantity=Effective(policy))
    assert found.value == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ClosedLoop(), "either horizon= or discount="),
        (lambda: ClosedLoop(discount=1), "up to but not 1"),
        (lambda: Effective([0.5, 0.6]), "must be a distribution"),
        (lambda: Cumulative(reward=[1]), r"reward must have shape \(3, 2\)"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ValueError, match=message):
        jem.empowerment(jem.TabularMDP(problems.tiny_table(0, 3, 2)[0]), 0, quantity=make())


@pytest.mark.parametrize("quantity", [ClosedLoop(2), Cumulative(), Effective()])
def test_a_simulator_is_told_what_would_serve(quantity):
    with pytest.raises(TypeError, match=r"TabularMDP\.from_function"):
        jem.empowerment(jem.systems.pendulum(), [0, 0], quantity=quantity)


def test_the_command_reaches_each_quantity(command, tmp_path):
    (tmp_path / "maze.txt").write_text("...\n.#.\n")
    (tmp_path / "reward.csv").write_text("0\n0\n0\n0\n1\n")
    for name, more in itertools.zip_longest(
        ["cumulative", "closed-loop", "effective"], ["--reward reward.csv"], fillvalue=""
    ):
        code, out, _ = command(f"map maze.txt --quantity {name} --discount 0.5 --bits {more}")
        settings = jem.load_map("maze.nc").settings
        assert (code, settings["quantity"], settings["discount"]) == (0, f"{name} empowerment", 0.5)
        assert "discount 0.5" in out
        most = jem.load_map("maze.nc").value.max()
        assert (f"{most:.4f} reward units" if more else f"{most / math.log(2):.4f} bits") in out
    code, out, _ = command("control maze.txt --quantity cumulative --start 0 --steps 3")
    assert code == 0
    start = jem.empowerment(jem.systems.grid_world("...\n.#.\n"), 0, quantity=Cumulative()).value
    assert f"cumulative empowerment: {start:.4f} before the first step" in out
    assert (
        "--discount goes with --quantity closed-loop" in command("map maze.txt --discount 0.5")[2]
    )


def test_a_picture_puts_each_score_at_its_state_and_in_its_unit():
    chain = jem.systems.chain(5)
    goal = Cumulative(reward=np.arange(5.0))
    values = jem.empowerment_map(chain, quantity=goal).value
    episodes = jem.control.run(chain, jem.control.follow(chain, goal), [0, 1], 6)
    ax = episodes[1].plot()[-1]
    steps, scores = ax.lines[0].get_data()
    assert scores == pytest.approx(values[episodes.states[1, steps.astype(int)]])
    assert ax.get_ylabel().split() == ["cumulative", "empowerment", "(reward", "units)"]
    ax = jem.control.run(chain, jem.control.greedy(chain, 2), 0, 6).plot()[-1]
    assert (ax.lines[0].get_xdata()[0], ax.get_ylabel()) == (1, "empowerment\n(nats)")


def test_an_assistant_clears_the_way():
    """A helper can push a box out of the way. It is paid only in its partner's options."""
    states = list(itertools.product(range(4), [True, False]))  # the partner's place, and the box

    def table(step, actions):
        return jem.TabularMDP.from_successors(
            [[states.index(step(*s, a)) for a in actions] for s in states]
        )

    partner = table(lambda x, box, a: (min(max(x + a, 0), 3) * (not box), box), [-1, 0, 1])
    helper = table(lambda x, box, a: (x, box and not a), [False, True])
    agent = jem.control.greedy([helper, partner], weights=[0, 1])
    assert states[int(jem.control.run(helper, agent, 0, 1).states[-1])] == (0, False)
    selfish = jem.control.greedy([helper, partner], weights=[1, 0.1])
    assert states[int(jem.control.run(helper, selfish, 0, 1).states[-1])] == (0, True)
