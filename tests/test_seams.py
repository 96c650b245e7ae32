"""A model and a quantity from outside the package get everything that the built-in ones do."""

import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jempower as jem


class Boat(jem.Model):
    """It rows along a river, and the farther from the weir at 0, the better the oars bite."""

    actions: np.ndarray
    bite: float
    sensor_std: ClassVar[float] = 0.5

    def sample(self, state, action, key):
        stroke = self.bite * action * jnp.tanh(state["place"])
        return {"place": state["place"] + stroke, "strokes": state["strokes"] + 1}

    def observe(self, state):
        return state["place"]

    def has_failed(self, state):
        return state["place"] < 0

    def describe(self):
        return {"model": "boat", "bite": float(self.bite)}


class Spread(jem.Quantity):
    """Half the log of 1 + the variance of the next observation, by more and more of the actions."""

    scale: float
    least: int = eqx.field(static=True, default=2)

    def prepare(self, model, state, key):
        after = jax.vmap(model.sample, (None, 0, None))(state, jnp.asarray(model.actions), key)
        return jax.vmap(model.observe)(after).ravel() / self.scale

    def plans(self, problem, tol):
        return self.least, len(problem)

    def solve(self, problem, plan, tol, warm_start):
        value, whole = (jnp.log1p(x.var()) / 2 for x in (problem[:plan], problem))
        error = jax.lax.stop_gradient(jnp.abs(value - whole))
        status = jnp.where(error <= tol, jem.Status.CONVERGED, jem.Status.PLAN_TOO_SMALL)
        return jem.Result(value, error, status), warm_start


BOAT = Boat(np.array([-1.0, 0.0, 1.0]), 0.8)
PLACES = np.linspace(0.01, 3, 200)
STATES = {"place": PLACES, "strokes": np.zeros(200, int)}


def open_loop(place):
    ends = place + 0.8 * BOAT.actions * math.tanh(place)
    return reference.gaussian_capacity(ends[:, None], [[0.25]])


def spread(place):
    return math.log1p(2 / 3 * (0.8 * math.tanh(place) / 0.5) ** 2) / 2


@pytest.mark.parametrize(
    ("quantity", "exact"),
    [(jem.quantities.OpenLoop(1), open_loop), (Spread(0.5), spread)],
    ids=["a new model", "a new model and quantity"],
)
def test_one_state_jit_a_map_a_store_and_an_agent(quantity, exact, tmp_path):
    expected, state = np.array(list(map(exact, PLACES[::20]))), {"place": 1.0, "strokes": 0}
    one = jem.empowerment(BOAT, state, quantity=quantity)
    assert one.converged
    assert one.value == pytest.approx(exact(1.0), abs=1e-3)

    def value(place):
        return jem.empowerment(BOAT, state | {"place": place}, quantity=quantity).value

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(PLACES[::20])
    assert values == pytest.approx(expected, abs=1e-3)
    x = PLACES[40]
    assert slopes[2] == pytest.approx((exact(x + 0.01) - exact(x - 0.01)) / 0.02, abs=5e-3)

    out = tmp_path / "boat.zarr"
    whole = jem.empowerment_map(BOAT, STATES, quantity=quantity, out=out).value.copy()
    assert whole[::20] == pytest.approx(expected, abs=1e-3)
    (out / "value" / "c.0").unlink()
    assert (jem.empowerment_map(BOAT, STATES, quantity=quantity, out=out).value == whole).all()
    assert jem.load_map(out).settings["bite"] == 0.8
    with pytest.raises(ValueError, match=r"its bite is 0\.8, not 0\.9"):
        jem.empowerment_map(Boat(BOAT.actions, 0.9), STATES, quantity=quantity, out=out)

    agent = jem.control.greedy(BOAT, quantity=quantity)
    episode = jem.control.run(BOAT, agent, {"place": 0.2, "strokes": 0}, 3)
    assert episode.actions.tolist() == [1, 1, 1]
    assert episode.states["strokes"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("start", [0.0, 9.0])
def test_an_agent_compiles_later_plans_once_a_decision_needs_them(start):
    """Below 8 the first plan is exact, since the third action leaves the variance as it is."""
    traced = []

    class Noted(Spread):
        def solve(self, problem, plan, tol, warm_start):
            traced.append(plan)
            return Spread.solve(self, problem, plan, tol, warm_start)

    def step(x, u):
        return x + jnp.where(x > 8, u + u**2, u) / 100

    model = jem.Simulator(step, [-1.0, 1.0, 1.5**0.5], sensor_std=1)
    agent = jem.control.greedy(model, quantity=Noted(0.01))
    exact = math.log1p(np.var(model.actions + (start > 8) * model.actions**2)) / 2
    for decide in (
        lambda: agent.step(agent.init(), [start])[1].score,
        lambda: jem.control.run(model, agent, [start], 55).scores,
    ):
        traced.clear()
        assert decide() == pytest.approx(exact, abs=1e-3)
        assert (3 in traced) == (start > 8)


def test_a_new_quantity_of_a_built_in_model():
    model = jem.Simulator(lambda x, u, k: x + k * u, [-1.0, 0, 1], sensor_std=1, params=1.0)
    sweep = {"params": [1.0, 2.0]}
    result = jem.empowerment_map(model, jem.Grid(x=0), quantity=Spread(1.0), sweep=sweep)
    assert result.value == pytest.approx(np.log1p([2 / 3, 8 / 3]) / 2, abs=1e-6)
    assert result.plot().get_ylabel() == "Spread (nats)"
    with pytest.raises(ValueError, match="give horizon, plan, budget and power to the quantity"):
        jem.empowerment(model, [0.0], 3, quantity=Spread(1.0))
