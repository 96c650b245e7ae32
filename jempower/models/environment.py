"""Worlds given by a JAX step function that takes a key, on any pytree."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jempower import checks
from jempower.base import Model
from jempower.models.functional import Functional
from jempower.numerics.hashing import numbers_of
from jempower.numerics.programs import Facts, Program, is_key
from jempower.numerics.pytrees import PyTree


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(checks.narrowed(x)).dtype), tree
    )


def _require_alike(before: PyTree, after: PyTree) -> None:
    if jax.tree.structure(after) != jax.tree.structure(before):  # type: ignore[operator]
        raise ValueError(
            "step must return only the next state, with the structure of the state, "
            f"{jax.tree.structure(before)!s:.200}; got {jax.tree.structure(after)!s:.200}"
        )
    for (path, old), new in zip(
        jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True
    ):
        floats = [jnp.issubdtype(x.dtype, jnp.floating) for x in (old, new)]
        if not is_key(new) and (old.shape != new.shape or floats == [False, True]):
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} is {old.dtype} of shape {old.shape}, but step "
                f"returns {new.dtype} of shape {new.shape} for it"
            )


class Environment(Functional):
    """A world with any kind of state, and any kind of chance. An immutable pytree.

    It is a snapshot: its functions keep the values that they read at its first use.

    Args:
        step: `step(key, state, action) -> next_state`, or with `params` as a fourth argument. The
            state is any pytree, of any types. All chance must come from the key.
        actions: One entry for each action; or their number, for 0, 1, 2 and so on.
        sensor: `sensor(state)` gives what counts, as any pytree. By default the whole state does.
        sensor_std: Gaussian noise on that. Without it, two outcomes are equal or wholly distinct.
        terminal: `terminal(state) -> bool`. All sequences that meet such a state are one outcome.
        states: Those that a map covers by default, stacked along one leading axis.
        **options: As for `Simulator`: `params`, `hold`, `sensor_periods` and `name`. With `names`,
            the state is a vector, and `periods`, `units` and `region` apply too.
    """

    default_states: PyTree

    def __init__(
        self,
        step: Callable,
        actions: Any,
        *,
        sensor: Callable | None = None,
        sensor_std: Any = None,
        terminal: Callable | None = None,
        params: Any = None,
        hold: int = 1,
        sensor_periods: Sequence[float | None] | None = None,
        states: PyTree = None,
        periods: Sequence[float | None] | None = None,
        names: Sequence[str] | None = None,
        units: Sequence[str] | None = None,
        region: Sequence[Any] | None = None,
        name: str = "",
    ) -> None:
        if isinstance(actions, int | np.integer):
            actions = np.arange(checks.whole_number(actions, "the number of actions"))
        Functional.__init__(self, False, **{k: x for k, x in locals().items() if k != "self"})
        if sensor_std is None and (periods or sensor_periods):
            raise ValueError("periods need a sensor_std; without one, wrap the angles in the step")
        if sensor is not None and any(self.periods or ()) and sensor_periods is None:
            raise ValueError("the state has angles, so give sensor_periods, with None for no angle")
        self.default_states = None if states is None else self.as_states(states, "states")

    @classmethod
    def from_gymnax(cls, env: Any, params: Any = None, **options: Any) -> "Environment":
        """A gymnax or Craftax environment, stepped without its automatic reset.

        An episode that ends is a failure. A time limit is none, and the clock is no outcome.

        Args:
            params: The environment's own. By default `env.default_params`.
            **options: As for `Environment`. Continuous actions need `actions`.
        """
        params = env.default_params if params is None else params
        ended = getattr(env, "is_terminated", None)
        if ended is None:  # It counts the time limit as an end.
            limits = [x for x in ("max_steps_in_episode", "max_timesteps") if hasattr(params, x)]
            params, ended = params.replace(**dict.fromkeys(limits, 2**30)), env.is_terminal
        if "actions" not in options and not hasattr(env.action_space(params), "n"):
            raise ValueError("this environment's actions are continuous; list some as actions=")
        actions = (
            options.pop("actions") if "actions" in options else int(env.action_space(params).n)
        )

        def step(key: Array, state: Any, action: Array, runs: bool = True) -> Any:
            after = env.step_env(key, state, action, params)[1]
            return after if runs else after.replace(time=state.time)

        def terminal(state: Any) -> Array:
            return jnp.asarray(ended(state, params), bool).reshape(())

        def at_time(time: Array, key: Array, state: Any, action: Array) -> tuple:
            after = step(key, state.replace(time=time), action)
            return after.replace(time=0), terminal(state.replace(time=time))

        key = jax.eval_shape(jax.random.key, 0)
        like, runs = jax.eval_shape(lambda key: env.reset_env(key, params)[1], key), True
        if hasattr(like, "time"):  # If nothing depends on it, it is stopped, so that states recur.
            action = 0 if isinstance(actions, int) else np.asarray(actions)[0]
            runs = Program(at_time, like.time, key, like, action).inputs_of()[0]
        options = {"terminal": terminal, "name": getattr(env, "name", "")} | options
        return cls(functools.partial(step, runs=runs), actions, **options)

    def __repr__(self) -> str:
        noise = (
            "" if self.sensor_std is None else f", sensor_std={checks.one_line(self.sensor_std)}"
        )
        return f"Environment({self.name!r}, {self.num_actions} actions{noise})"

    @property
    def state_ndim(self) -> int | None:  # type: ignore[override]
        return 1 if self.names else None

    def options(self) -> dict[str, Any]:
        options = Functional.options(self)
        return {"states": options.pop("default_states")} | options

    def as_states(self, states: Any, name: str) -> PyTree:
        return self._vectors(states, name) if self.names else Model.as_states(self, states, name)

    def _arguments(self, key: Any, state: PyTree, action: Any) -> tuple:
        return key, state, action, *(() if self.params is None else [self.params])

    @checks.standard_promotion()
    def sample(self, state: PyTree, action: Any, key: Any) -> PyTree:
        """The next state. `action` is an entry of `actions`."""
        state = jax.tree.map(
            jnp.asarray, checks.in_working_precision(self.as_states(state, "state"))
        )
        action = jnp.asarray(action, jax.dtypes.canonicalize_dtype(self.actions.dtype))
        after = self.dynamics(*self._arguments(checks.as_key(key), state, action))
        _require_alike(state, after := jax.tree.map(jnp.asarray, after))
        # A key in the state is no outcome, and the step was checked not to draw from it.
        return jax.tree.map(
            lambda old, new: old if is_key(new) else new.astype(old.dtype), state, after
        )

    @checks.standard_promotion()
    def observe(self, state: PyTree) -> PyTree:
        """The observation, before any noise."""
        seen = state if self.sensor is None else self.sensor(state)
        if self.sensor_std is None:
            return seen
        return self._as_vector(jnp.concatenate([x.astype(float).ravel() for x in numbers_of(seen)]))

    def ready(self, state: PyTree) -> tuple[Self, Facts]:
        state, key = _shapes(state), jax.eval_shape(jax.random.key, 0)
        action = jax.ShapeDtypeStruct(
            self.actions.shape[1:], jax.dtypes.canonicalize_dtype(self.actions.dtype)
        )
        arguments, changes = self._arguments(key, state, action), {"default_states": None}
        changes["dynamics"], facts = self.dynamics.bound(*arguments)  # type: ignore[assignment]
        program, source = self.dynamics.program(*arguments), self.dynamics.source
        _require_alike(state, program.shapes)
        if source is None:
            return self._bound(changes), program.facts._replace(one_precision=True)
        if facts.digest not in source.findings:
            source.findings[facts.digest] = _uses_key(
                program, len(jax.tree.leaves(self.dynamics.arrays))
            )
        for name in "terminal", "sensor":
            if (function := getattr(self, name)) is not None:
                changes[name], own = function.bound(state)
                if own.draws:
                    raise ValueError(f"{name} draws random numbers; only step may, from its key")
                facts = facts.join(own)
        facts = facts._replace(draws=source.findings[program.facts.digest], one_precision=True)
        return self._bound(changes), facts


def _uses_key(program: Program, index: int) -> bool:
    """Whether the step's outcome depends on its key. Chance from anywhere else is refused."""
    outcomes = [not is_key(x) for x in jax.tree.leaves(program.shapes)]
    if program.draws_without(index, outcomes):
        raise ValueError(
            "step draws from a key in the state or of its own, so its noise would look "
            "controllable. Draw from the key that step is given, or put that one into the state"
        )
    return program.inputs_of(outcomes)[index]
