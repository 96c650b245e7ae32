"""The seams: what a model and a quantity are, and what every computation returns."""

import abc
import enum
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from jempower.numerics.programs import Facts, Program, is_key

# Kernels return JAX arrays, and calls that finish on the host return NumPy arrays.
type AnyArray = Any
type PyTree = Any
# `function(model, state, *arguments)` and its arguments, to run on the float64 model and state.
InFloat64 = Callable[..., Any]


# A value that a learned model is more unsure of, in nats, rests on too little data.
MOST_UNCERTAINTY = 0.2


class Status(enum.IntEnum):
    """Why a value does or does not meet its tolerance. The numbers are stored in files."""

    CONVERGED = 0
    ITERATION_LIMIT = 1
    PRECISION_LIMIT = 2
    PLAN_TOO_SMALL = 3
    TOO_LARGE = 4
    INVALID_INPUT = 5
    DIVERGED = 6
    LOWER_BOUND = 7
    BUDGET_LIMIT = 8
    NO_SLOPE = 9
    SAMPLE_LIMIT = 10

    @property
    def message(self) -> str:
        """The cause and the remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "the error is within tol",
    Status.ITERATION_LIMIT: "the solver ran out of iterations; loosen tol",
    Status.PRECISION_LIMIT: (
        "floating-point rounding exceeds tol; loosen tol, or use float64 "
        "(jax.enable_x64(), or --float64 on the command line). Calls outside jit have tried that "
        "already: there the dynamics are chaotic, or an outcome lies exactly on a threshold"
    ),
    Status.PLAN_TOO_SMALL: (
        "the integration is too coarse for tol; loosen tol or, under jit, pass a larger plan"
    ),
    Status.TOO_LARGE: (
        "the outcomes are too many to compare in memory; shorten the horizon, use fewer actions, "
        "or keep only some sequences with budget="
    ),
    Status.INVALID_INPUT: "the input is not valid; repeat the call outside jit to see the cause",
    Status.DIVERGED: (
        "the dynamics gave NaN or infinity; use a smaller time step, or mark such states "
        "with terminal="
    ),
    Status.LOWER_BOUND: (
        "the value is a lower bound, since not every input was tried; the error is that of the "
        "value of those that were"
    ),
    Status.BUDGET_LIMIT: (
        "outcomes far from all that were kept had to be dropped; raise budget, or raise the noise"
    ),
    Status.SAMPLE_LIMIT: (
        "the outcomes are too many for sampling to reach tol; give a sensor that keeps only what "
        "matters, raise sensor_std, or loosen tol"
    ),
    Status.NO_SLOPE: (
        "an action moves the state, but has no slope where power= linearises it; leave power= out "
        "to use the listed actions, or make the step smooth in the action"
    ),
}


# The statuses from the least grave to the gravest.
GRAVITY = np.array([0, 7, 8, 1, 2, 3, 10, 4, 9, 5, 6], np.int8)
RANKS = np.argsort(GRAVITY).astype(np.int8)


class AccuracyWarning(UserWarning):
    """Some values missed their tolerance, or tell nothing."""


class Estimate(eqx.Module):
    """Values with their errors.

    Attributes:
        value: In nats. NaN where there is no answer.
        error: The numerical error of `value`, in nats.
        status: A `Status` number for each value.
    """

    value: AnyArray
    error: AnyArray
    status: AnyArray

    __getattribute__ = object.__getattribute__  # as in `Model`

    @property
    def converged(self) -> AnyArray:
        """Whether `error` is within the tolerance asked for. Never true of NaN."""
        return self.status == int(Status.CONVERGED)

    @property
    def thin(self) -> AnyArray:
        """Where a learned model had too little data: `uncertainty` is over 0.2 nats."""
        if (uncertainty := getattr(self, "uncertainty", None)) is None:
            return np.zeros(np.shape(self.value), bool)
        return uncertainty > MOST_UNCERTAINTY


class Result(Estimate):
    """A capacity, and the input that achieves it.

    Attributes:
        value: In nats. NaN if there is no answer.
        error: Its numerical error.
        status: Its `Status` number.
        distribution: The best weights over a channel's rows, or over `sequences`.
        sequences: For empowerment, one row of action indices for each weight. With a `Box`, the
            actions themselves.
        uncertainty: For a learned model, about how many nats its ignorance may hide.
        ceiling: The log of the number of distinct outcomes, where that is known.
    """

    distribution: AnyArray = None
    sequences: AnyArray = None
    uncertainty: AnyArray = None
    ceiling: AnyArray = None

    def __repr__(self) -> str:
        if isinstance(self.value, jax.core.Tracer) or np.shape(self.value) != ():
            return super().__repr__()
        hidden = "" if self.uncertainty is None else f", uncertainty={float(self.uncertainty):.2g}"
        return (
            f"Result(value={float(self.value):.6g}, error={float(self.error):.2g}, "
            f"status={Status(int(self.status)).name}{hidden})"
        )


def replaced[Module: eqx.Module](module: Module, /, **changes: Any) -> Module:
    """A copy with these fields, made without its constructor and Equinox's slow checks."""
    new = object.__new__(type(module))
    vars(new).update(vars(module), **changes)
    return new


def invalidate(result: Result, where: ArrayLike, status: ArrayLike) -> Result:
    """NaN and `status` if `where` holds."""
    return replaced(
        result,
        value=jnp.where(where, jnp.nan, result.value),
        error=jnp.where(where, jnp.nan, result.error),
        status=jnp.where(where, status, result.status).astype(jnp.int8),
        distribution=jax.tree.map(lambda x: jnp.where(where, jnp.nan, x), result.distribution),
    )


def widened(array: np.ndarray, width: int, name: str) -> np.ndarray:
    """A batch's distributions padded with weights of 0, or its sequences with repeats."""
    padding = [(0, (width - array.shape[1]) * (k == 1)) for k in range(array.ndim)]
    return np.pad(array, padding, "edge" if name == "sequences" else "constant")  # type: ignore[call-overload]


def join(parts: list[Result]) -> Result:
    """Results for consecutive states as one. Shorter lists of sequences get weights of 0."""
    if parts[0].distribution is not None:
        most = max(part.distribution.shape[1] for part in parts)

        def widen(part: Result) -> Result:
            arrays = {
                key: x
                for key in ("distribution", "sequences")
                if (x := vars(part)[key]) is not None
            }
            return replaced(part, **{key: widened(x, most, key) for key, x in arrays.items()})

        parts = list(map(widen, parts))
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


class Model(eqx.Module):
    """How a world moves. To define a new kind, subclass it, and give it `actions` and `sample`.

    It is an Equinox module, so its fields are an immutable pytree. It may also have the attributes
    `sensor_std`, `hold`, `periods`, `names`, `units`, `region` and `name` of a `Simulator`, which
    but for the first must be static fields or class variables.
    """

    # The axes of one state. None for a pytree, whose batches are stacked along one leading axis.
    state_ndim: ClassVar[int | None] = None
    learned: ClassVar[bool] = False

    # Equinox would make a pytree of each method that is looked up, which doubles small calls' time.
    __getattribute__ = object.__getattribute__

    def __getattr__(self, name: str) -> Any:
        # As class attributes, these would become the defaults of a subclass's fields.
        if name not in _OPTIONAL:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return _OPTIONAL[name]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # jax.jit hashes a bound method, and so its object. Arrays have no hash.
        cls.__hash__ = object.__hash__  # type: ignore[method-assign]

    @abc.abstractmethod
    def sample(self, state: PyTree, action: Any, key: Array) -> PyTree:
        """The next state. `action` is an entry of `actions`, and `key` a `jax.random` key."""

    def observe(self, state: PyTree) -> PyTree:
        """What counts of a state, before any noise. By default, all of it."""
        return state

    def has_failed(self, state: PyTree) -> Bool[Array, ""]:
        """Whether the state is terminal. By default none is."""
        return jnp.array(False)

    def describe(self) -> dict[str, Any]:
        """Its settings, as JSON holds them. Files record them, and stores compare them."""
        return {"model": self.name or type(self).__name__}

    @property
    def num_actions(self) -> int:
        return len(self.actions)

    @property
    def observed_periods(self) -> tuple[float | None, ...]:
        return self.periods or ()

    @property
    def can_fail(self) -> bool:
        return type(self).has_failed is not Model.has_failed

    def require_list(self, user: str) -> None:
        if self.boxed:
            raise ValueError(
                f"{user} needs a list of actions, not a Box; use replace(actions=[...])"
            )

    def observed_size(self, state: PyTree) -> int:
        """The numbers in an observation."""
        return sum(
            x.size for x in jax.tree.leaves(jax.eval_shape(lambda x: self.observe(x), state))
        )

    def step(self, state: PyTree, action: Any) -> PyTree:
        """The next state, for a model that ignores its key."""
        return self.sample(state, action, jax.random.key(0))

    def labels(self, dims: int) -> tuple[str, ...]:
        """Each dimension's name with its unit."""
        names, units = self.names or [f"x{k}" for k in range(dims)], self.units or [""] * dims
        return tuple(f"{n} ({unit})" if unit else n for n, unit in zip(names, units, strict=True))

    def as_states(self, states: Any, name: str) -> PyTree:
        """One state or a batch, checked, with arrays for leaves. A list is one array."""

        def convert(path: tuple, x: Any) -> AnyArray:
            if is_key(x) or any(isinstance(y, jax.core.Tracer) for y in jax.tree.leaves(x)):
                return x if is_key(x) else jnp.asarray(x)
            if (x := np.asarray(x)).dtype.kind not in "biuf" or np.isnan(x).any():
                fault = "holds NaN" if x.dtype.kind == "f" else f"is no array of numbers: {x}"
                raise ValueError(f"{name}{jax.tree_util.keystr(path)} {fault:.80}")
            return x

        def is_array(x: Any) -> bool:
            return isinstance(x, list) and all(isinstance(y, int | float | list) for y in x)

        return jax.tree.map_with_path(convert, states, is_leaf=is_array)

    def ready(self, state: PyTree) -> tuple[Self, Facts]:
        """The model to compile for at states like this one, and what its functions do."""

        def everything(model: Model, state: PyTree, key: Array) -> tuple:
            action = jnp.asarray(model.actions)[0]
            return model.sample(state, action, key), model.observe(state), model.has_failed(state)

        program = Program(everything, self, state, jax.eval_shape(jax.random.key, 0))
        return self, program.facts._replace(one_precision=True, draws=program.inputs_of()[-1])

    def successors(self, state: PyTree, action: Any, key: Array, count: int) -> tuple[PyTree, Any]:
        """Next states along a leading axis, and their weights in an expectation."""
        after = jax.vmap(self.sample, (None, None, 0))(state, action, jax.random.split(key, count))
        return after, np.full(count, 1 / count)


_OPTIONAL: dict[str, Any] = {
    "boxed": False,
    "hold": 1,
    "name": "",
    "noisy": False,
    "smooth": False,
    "tabular": False,
}
_OPTIONAL |= dict.fromkeys(["dims", "layout", "names", "periods", "process_std", "region"])
_OPTIONAL |= dict.fromkeys(["sensor", "sensor_std", "default_states", "units"])


class Quantity(eqx.Module):
    """What is asked of a model. To define a new one, subclass it, and give it `solve`.

    It is an Equinox module. Its fields are its settings, and those that fix shapes must be static.
    `prepare` and `solve` are pure functions of one state; jempower batches and compiles them.
    """

    default_tol: ClassVar[float] = 1e-3
    ceiling_advice: ClassVar[str] = ""

    __getattribute__ = object.__getattribute__

    @property
    def label(self) -> str:
        """Its name in files and plots."""
        return type(self).__name__

    def describe(self) -> dict[str, Any]:
        """Its settings, as JSON holds them. By default, its fields."""
        return {key: brief(x) for key, x in vars(self).items() if x is not None}

    def method(self, model: Model, state: PyTree, facts: Facts) -> "Quantity":
        """The form of it that serves this model, or an error that says what the model lacks."""
        return self

    def prepare(self, model: Model, state: PyTree, key: Array) -> PyTree:
        """The problem that one state poses. By default, just these arguments."""
        return model, state, key

    def plans(self, problem: PyTree, tol: float) -> tuple[Hashable, ...]:
        """Static sizes, cheapest first. The next is tried after the status `PLAN_TOO_SMALL`.

        Only the problem's shapes are known here. By default there is one plan, None.
        """
        return (None,)

    def solve(self, problem: PyTree, plan: Any, tol: Array, warm_start: Any) -> tuple[Result, Any]:
        """The result, and a warm start for the next state. The first gets `cold_start`'s."""
        raise NotImplementedError(f"{type(self).__name__} must define solve")

    def cold_start(self, problem: PyTree, plan: Any) -> Any:
        """A warm start that says nothing. By default None, and then none is passed on."""

    # The rest serves the built-in quantities.

    measures_rounding: ClassVar[bool] = False  # by `prepare_exactly`

    @property
    def sequences(self) -> AnyArray:
        """The action sequences of the weights, if all states share them."""

    @property
    def fallback(self) -> "Quantity | None":
        """Another method, for the states for which every plan was too small."""
        return None

    def defers(self, problem: PyTree, tol: Any) -> AnyArray:
        """Whether a problem, or each of a batch, should go to the fallback at once."""
        return False

    def lacks_gradient(self, problem: PyTree, tol: Any) -> AnyArray:
        """Whether the value may have a slope that differentiating its samples would miss."""
        return False

    def for_member(self, policy: AnyArray) -> Self:
        """With one state's own distribution over its sequences."""
        return eqx.tree_at(lambda method: method.asked.policy, self, policy)

    def sizes(self) -> tuple[int, int]:
        """The states in a chunk, and those of them that a CPU should prepare in lockstep."""
        return 64, 1

    def factorises(self, model: Model, state: PyTree) -> bool:
        """Whether its own kernels call LAPACK."""
        return False

    def prepare_exactly(self, model: Model, state: PyTree, key: Array, wide: InFloat64) -> PyTree:
        """`prepare`, where the model can also be run in float64."""
        raise NotImplementedError

    def with_gradient(self, problem: PyTree, result: Result, tol: Array, plans: tuple) -> Result:
        """Make a result differentiable that came from a problem whose gradient was stopped."""
        raise NotImplementedError


def brief(array: Any) -> Any:
    """An array as JSON holds it. A large one, such as a network's weights, is given by shape."""
    if not isinstance(array, np.ndarray | jax.Array):
        return array if isinstance(array, int | float | str) else repr(array)
    return np.asarray(array).tolist() if array.size <= 256 else f"shape {array.shape}"
