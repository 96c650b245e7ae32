"""The seams: what a model and a quantity are."""

import abc
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jempower.numerics.programs import Facts, Program, is_key
from jempower.numerics.pytrees import AnyArray, PyTree
from jempower.results import Result

# `function(model, state, *arguments)` and its arguments, to run on the float64 model and state.
InFloat64 = Callable[..., Any]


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
    unit: ClassVar[str] = "nats"  # of an agent's scores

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
