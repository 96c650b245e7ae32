"""A user's function, captured once, so that a model is a snapshot of what it computed."""

import contextlib
import copy
import functools
import random
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jempower import checks
from jempower.numerics.programs import Facts, Program, digest

RANDOM_STEPS = "give Gaussian noise as process_std=, or any other in a jem.Environment"
# A generator that a function makes for itself shows only in results that differ.
MAKERS, REPEATS = {"default_rng", "RandomState", "Random", "SystemRandom"}, 32
MOST_SEARCHED = 2000

# JAX caches the traces of loop bodies by the function's identity, with the globals that they read.
# Under a new value of this context it traces them again.
_capture = jax.make_user_context()


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return set(code.co_names).union(*inner)


def _within_reach(function: Any) -> tuple[list[Any], set[str]]:
    """The generators of random numbers that a function can get at, and the names that it uses."""
    found, names = [function, np.random.get_bit_generator(), random.random], {"__call__"}  # type: ignore[attr-defined]
    seen = set(map(id, found))
    for x in found:
        more: list[Any] = []
        if isinstance(x, types.FunctionType):
            if (x.__module__ or "").partition(".")[0] not in ("jax", "equinox", "jempower"):
                names |= (own := _names(x.__code__))
                more += [x.__globals__.get(name) for name in own] + list(x.__defaults__ or ())
                with contextlib.suppress(ValueError):  # A cell may still be empty.
                    more += [cell.cell_contents for cell in x.__closure__ or ()]
        elif isinstance(x, dict | list | tuple):
            more += list(x.values() if isinstance(x, dict) else x)[:100]
        elif isinstance(x, functools.partial):
            more += [x.func, x.args, x.keywords]
        elif isinstance(x, types.MethodType | types.BuiltinMethodType):
            more += [getattr(x, "__func__", None), x.__self__]
        elif isinstance(x, types.ModuleType | type):
            more += map(vars(x).get, names)
        else:
            more += [*getattr(x, "__dict__", {}).values(), type(x)]
        for y in more:
            if id(y) not in seen and len(found) < MOST_SEARCHED:
                seen.add(id(y))
                found.append(y)
    kinds = np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random
    return [x for x in found if isinstance(x, kinds) and type(x) is not random.SystemRandom], names


def _position(generator: Any) -> list[Any]:
    if isinstance(generator, random.Random):
        return [generator.getstate()]
    legacy = isinstance(generator, np.random.RandomState)
    bits = getattr(generator, "bit_generator", generator)
    leaves = jax.tree.leaves(generator.get_state(False) if legacy else bits.state)
    return [x.tobytes() if isinstance(x, np.ndarray) else x for x in leaves]


def _in_precision(shapes: Any) -> Any:
    """Shapes whose ordinary floats and integers have the width that JAX now gives them."""

    def convert(x: Any) -> jax.ShapeDtypeStruct:
        dtype = jnp.result_type(x)
        for kind in float, int:
            if dtype in (np.dtype(kind), np.dtype(f"{kind.__name__}32")):
                dtype = jax.dtypes.canonicalize_dtype(kind)
        return jax.ShapeDtypeStruct(np.shape(x), dtype)

    return jax.tree.map(convert, shapes)


class Source:
    """A function and its programs: for each shape of its arguments, one in each precision.

    Sources are equal if their `key` is, and JAX compiles once for all that are equal.
    """

    def __init__(self, function: Any, name: str, both_precisions: bool) -> None:
        self.function, self.name, self.both_precisions = function, name, both_precisions
        self.programs: dict[Hashable, Program | Exception] = {}
        self.findings: dict[Hashable, Any] = {}  # what was worked out about it, to do so once
        self.key: Hashable = object()
        self._first: list[tuple[Any, bool, str]] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return repr(self.function)

    def shapes(self, arguments: Any) -> Any:
        if self.both_precisions:
            return _in_precision(arguments)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype), arguments
        )

    def _call(self, arrays: Any, *arguments: Any) -> Any:
        found = eqx.combine(arrays, self.function)(*arguments)
        return jnp.asarray(found) if self.both_precisions else found

    def _trace(self, shapes: Any) -> Program:
        try:
            with _capture(object()), jax.default_matmul_precision("highest"):
                return Program(self._call, *shapes)
        except (jax.errors.JAXTypeError, ValueError) as error:
            cause = error if isinstance(error, TypeError) else error.__cause__
            if not isinstance(cause, jax.errors.JAXTypeError):
                raise
            raise TypeError(
                f"{self.name} must be written in JAX, but it needs a concrete value "
                f"({type(cause).__name__}). Use jax.numpy for numpy and math, and jnp.where for "
                "if; or wrap it in jax.pure_callback"
            ).with_traceback(error.__traceback__) from None

    def _capture(self, shapes: Any) -> Program:
        generators, names = _within_reach(self.function)
        before, program = list(map(_position, generators)), self._trace(shapes)
        if program.converted:
            program = self._trace(shapes)
        again = (self._trace(shapes).facts for _ in range(REPEATS * bool(names & MAKERS)))
        if before != list(map(_position, generators)) or any(x != program.facts for x in again):
            raise ValueError(
                f"{self.name} draws from NumPy's or Python's random numbers, which JAX would "
                f"freeze at one draw; {RANDOM_STEPS}"
            )
        return program

    def program(self, arguments: Any) -> Program:
        """That for these arguments in the present precision, captured at its first use."""

        def slot(shapes: Any) -> Hashable:
            leaves, structure = jax.tree.flatten(shapes)
            return structure, *((x.shape, x.dtype) for x in leaves), jax.enable_x64.value

        shapes = self.shapes(arguments)
        if slot(shapes) not in self.programs:
            self._require_unchanged()
            self.programs[slot(shapes)] = program = self._capture(shapes)
            self._first[:] = self._first or [(shapes, jax.enable_x64.value, program.facts.digest)]
            if self.both_precisions:
                with jax.enable_x64(not jax.enable_x64.value):
                    try:
                        self.programs[slot(self.shapes(shapes))] = self._trace(self.shapes(shapes))
                    except Exception as error:  # It matters only if that precision is asked for.
                        self.programs[slot(self.shapes(shapes))] = error
        if isinstance(found := self.programs[slot(shapes)], Exception):
            raise found
        return found

    def _require_unchanged(self) -> None:
        for shapes, wide, known in self._first:
            with jax.enable_x64(wide):
                if self._capture(shapes).facts.digest != known:
                    raise ValueError(
                        f"{self.name} reads values that have changed since this model was made, "
                        "and is now needed for arguments of another shape or type; make a new model"
                    )


class Function(eqx.Module):
    """Any callable as a pytree of arrays. A neural network's weights stay leaves.

    Without a `source`, it is one of the library's own: pure and smooth, so it is simply called.
    """

    arrays: Any
    closure: list[Any]
    source: Source | None = eqx.field(static=True)
    own: Any = eqx.field(static=True, default=None)

    @classmethod
    def of(cls, function: Any, name: str, both_precisions: bool = True) -> "Function":
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {function!r:.60}")
        if isinstance(function, cls):
            return function
        arrays, rest = eqx.partition(function, eqx.is_array)
        arrays = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, arrays)
        return cls(arrays, [], Source(rest, name, both_precisions))

    @classmethod
    def built_in(cls, function: Callable) -> "Function":
        return cls(None, [], None, function)

    def __call__(self, *arguments: Any) -> Any:
        if self.source is None:
            return self.own(*arguments)
        tree = checks.in_working_precision((self.arrays, *arguments))
        typed = jax.tree.map(
            lambda x, like: (
                x
                if jax.typeof(x).dtype == like.dtype and not jax.typeof(x).weak_type
                else jnp.asarray(x, like.dtype)
            ),
            tree,
            self.source.shapes(tree),
        )
        return self.source.program(tree)(*typed, closure=self.closure)

    def program(self, *arguments: Any) -> Program:
        if self.source is None:
            return _program_of(self.own, *map(np.shape, arguments))
        return self.source.program((self.arrays, *arguments))

    def snapshot(self, guesses: Iterable[tuple], fits: Callable[[Any, Any], bool]) -> tuple | None:
        """Capture it now, for the first of these arguments that its result fits, and give those.

        If there are none, it is captured at its first use, which reports what is wrong.
        """
        if self.source is None or self.source.programs:
            return None
        for arguments in guesses:
            with contextlib.suppress(Exception):
                program = self.program(*arguments)
                if fits(arguments, program.shapes):
                    if not program.closure:
                        self.source.key = _identity(self.source.function), program.facts.digest
                    return arguments
        return None

    def bound(self, *arguments: Any) -> tuple["Function", Facts]:
        """A copy for kernels that call it with such arguments, and its facts.

        Two such copies are equal if they compute the same, even from other function objects.
        """
        if self.source is None:
            return self, Facts(digest((), getattr(self.own, "__module__", "")), substeps=4)
        program, source = self.program(*arguments), copy.copy(self.source)
        facts = program.facts
        if source.both_precisions:
            try:
                with jax.enable_x64():
                    twin = self.program(*arguments)
                wide = twin.facts._replace(one_at_a_time=not (twin.closure or twin.embeds))
            except Exception:
                wide = Facts(casts_down=True)
            narrow = wide.casts_down or bool(program.closure) or facts.calls_back
            facts, source.key = (
                facts._replace(one_precision=narrow, one_at_a_time=wide.one_at_a_time),
                wide.digest,
            )
        hidden = facts.calls_back or facts.has_rules
        source.key = source.both_precisions and source.key, facts.digest, hidden and self.source.key
        return Function(self.arrays, self.closure or program.closure, source), facts


@functools.lru_cache
def _program_of(function: Callable, *shapes: tuple[int, ...]) -> Program:
    return Program(function, *map(np.zeros, shapes))


def _identity(function: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(function)
    return structure, *(x if isinstance(x, Hashable) else id(x) for x in leaves)
