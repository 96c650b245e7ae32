"""Exploring a continuous system by the empowerment of a model that is learned online."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jempower import checks
from jempower.checks import as_key
from jempower.control.agents import Decision, best, next_draw, sparingly
from jempower.control.greedy import successor_values
from jempower.exploration.outline import outline_of
from jempower.exploration.tabular import Explorer
from jempower.gp import transitions
from jempower.gp.dynamics import Dynamics
from jempower.gp.learning import Recipe, learn
from jempower.gp.model import LearnedModel
from jempower.gp.transitions import Transitions
from jempower.models.simulator import Simulator
from jempower.numerics.pytrees import replaced
from jempower.quantities import tree
from jempower.quantities.empowerment import one_state
from jempower.quantities.open_loop import OpenLoop
from jempower.results import Result, Status
from jempower.runtime import kernels
from jempower.runtime.executor import Executor

# A model is searched again after `refit_every` steps, or once its data has grown by this share.
REFIT_GROWTH = 0.1
# Scores near the ceiling differ by less than the solver's error, so they need no more than this.
TOL = 0.01


class Experience(NamedTuple):
    """The memory of the explorer that learns a model."""

    model: LearnedModel | None  # None until there is enough to fit
    early: tuple[tuple, ...]  # the transitions before then
    last: tuple[np.ndarray, np.ndarray] | None  # the state and the action of the last decision
    fitted: int  # transitions at the last search
    key: Array


@kernels.kernel
def _decide(
    model: LearnedModel, key: Array, state: Array, *, horizon: int, sparing: bool
) -> tuple[Array, Decision]:
    executor, actions = Executor(OpenLoop(horizon), model, state, TOL), model.actions
    ceiling, first = horizon * np.log(model.num_actions), jnp.zeros(())
    if model.sensor is None:  # What is not known of the step itself counts too.
        unknown = jax.vmap(model.latent_std, (None, 0))(state, actions) / model.sensor_std
        first = 0.5 * jnp.log1p(unknown**2).sum(1)

    def optimistic(found: Result) -> Array:
        return ceiling - (ceiling - found.value) * jnp.exp(-(found.uncertainty + first))

    found, lacking = successor_values(executor, state, key, sparing, optimistic)
    scores, (key, draw) = optimistic(found), next_draw(key)
    index = best(scores, draw, 1e-4)
    status = jnp.where(lacking, Status.PLAN_TOO_SMALL, found.status[index])
    return key, Decision(actions[index], index, scores[index], found.error[index], status)


class Optimist(Explorer):
    """It fits on the host, so its `step` cannot be traced."""

    outline: Simulator
    horizon: int = eqx.field(static=True)
    refit_every: int = eqx.field(static=True)
    recipe: Recipe = eqx.field(static=True)

    label = "optimistic"

    def init(self, key: Array | int = 0) -> Experience:
        return Experience(None, (), None, 0, as_key(key))

    def restart(self, memory: Experience) -> Experience:
        return memory._replace(last=None)

    def model(self, memory: Experience) -> LearnedModel:
        """What it has learned."""
        if memory.model is None:
            raise ValueError(
                f"a model needs {transitions.FEWEST_ROWS} transitions; take more steps"
            )
        return memory.model

    def _first_model(self, data: Transitions) -> LearnedModel:
        dims, like = data.states.shape[1], self.outline
        periods, names = (
            like.periods or (None,) * dims,
            like.names or tuple(f"x{k}" for k in range(dims)),
        )
        marks, most = transitions.marks_of(None, len(data.states)), self.recipe.max_centres
        # With room for all its centres from the start, its kernels are compiled once.
        fit = learn(data, marks, Dynamics(periods), self.recipe, names, fewest_centres=most)
        return LearnedModel(**like.options() | fit.parts())

    def _learn(self, memory: Experience, transition: tuple) -> Experience:
        if memory.model is None:
            early = (*memory.early, transition)
            if len(early) < transitions.FEWEST_ROWS:
                return memory._replace(early=early)
            model = self._first_model(Transitions.of(*zip(*early, strict=True)))
            return memory._replace(model=model, early=(), fitted=len(early))
        model = memory.model.add(*transition)
        count = len(model.transitions.states)
        if count - memory.fitted < max(self.refit_every, REFIT_GROWTH * memory.fitted):
            return memory._replace(model=model)
        return memory._replace(model=model.relearned(), fitted=count)

    @checks.standard_promotion()
    def step(self, memory: Experience, state: Any) -> tuple[Experience, Decision]:
        if checks.is_traced(self, memory, state):
            raise TypeError("this explorer fits its model on the host, so it cannot be traced")
        state, actions = one_state(self.outline, state).astype(float), self.outline.actions
        if memory.last is not None:
            memory = self._learn(memory, (*memory.last, state))
        if memory.model is None:
            key, draw = next_draw(memory.key)
            index = int(float(draw) * len(actions))
            decision = Decision(actions[index], index, self.horizon * np.log(len(actions)))
        else:
            # Only the posterior's own doubt draws it on, and its scores are too rough for samples.
            ready = replaced(memory.model.ready(state)[0], support=None, has_limits=False)
            decide = functools.partial(_decide, ready, memory.key, state, horizon=self.horizon)
            key, decision = sparingly(decide)
        return memory._replace(
            last=(state, np.ravel(actions[int(decision.index)])), key=key
        ), decision


def optimistic(
    like: Simulator, *, horizon: int = 3, refit_every: int = 10, max_centres: int = 128
) -> Optimist:
    """An explorer that learns a Gaussian process as it acts, and follows its empowerment.

    What a model does not know lowers its empowerment, so a greedy agent would avoid the unknown.
    This one moves each successor's score from its empowerment toward the ceiling, ln(number of
    sequences), by the share 1 - exp(-uncertainty). Its first ten actions are random.

    Args:
        like: Gives the actions, the sensor, the angles and the labels. Its step is never used.
        refit_every: The steps between searches for the hyperparameters; later, a tenth of all
            steps so far. Every transition is added at once.
        max_centres: As for `jempower.gp.fit`.
    """
    outline, horizon = outline_of(like), checks.whole_number(horizon, "horizon")
    tree.count_sequences(outline.num_actions, horizon, way_out="or look further with hold=")
    recipe = Recipe.of(False, max_centres, True)
    return Optimist(outline, horizon, checks.whole_number(refit_every, "refit_every"), recipe)
