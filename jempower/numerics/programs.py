"""Functions as jaxprs that own their constants, and the facts that their equations show."""

import hashlib
import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

_JUMPS = {"argmax", "argmin", "ceil", "eq", "floor", "ge", "gt", "le", "lt", "rem", "round", "sign"}
_DRAWS = {"random_bits", "random_gamma", "rng_bit_generator", "rng_uniform", "threefry2x32"}
_LAPACK = {"cholesky", "eig", "eigh", "geqp3", "geqrf", "lu", "qr", "schur", "svd"}
_LAPACK |= {"triangular_solve", "tridiagonal_solve"}
_embedding: dict[str, bool] = {}


class Facts(NamedTuple):
    """What a program does. Each field but the first combines over programs by its maximum."""

    digest: str = ""  # of its equations and constants; the same in every process
    draws: bool = False  # random numbers
    jumps: bool = False  # it compares or rounds floats, so one rounding can change its branch
    casts_down: bool = False  # from float64 to float32
    one_precision: bool = False  # it cannot be run in float64 as well
    one_at_a_time: bool = False  # it can, but not inside a float32 kernel
    calls_back: bool = False  # into Python
    has_rules: bool = False  # of differentiation, which are Python code that the digest misses
    factorises: bool = False  # matrices, by LAPACK
    substeps: int = 1  # the trips of its nested loops, where they are known
    width: int = 1  # the numbers in its largest intermediate array

    def join(self, *others: "Facts") -> "Facts":
        digests, *rest = zip(self, *others, strict=True)
        return Facts(digest((), " ".join(digests)), *map(max, rest))


def is_key(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    return not isinstance(dtype, np.dtype | None) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def digest(arrays: Iterable[Any], text: str = "") -> str:
    """A hash of the text, and of the shapes and contents of the arrays that are not traced."""
    hashed = hashlib.sha256(text.encode())
    for array in arrays:
        if not isinstance(array, jax.core.Tracer):
            array = np.asarray(jax.random.key_data(array) if is_key(array) else array, order="C")
            hashed.update(str(array.shape).encode())
            hashed.update(array.reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def _is_jaxpr(x: Any) -> bool:
    return isinstance(x, core.Jaxpr | core.ClosedJaxpr)


def _inner(equation: Any) -> Iterator[Any]:
    for param in equation.params.values():
        yield from filter(_is_jaxpr, param if isinstance(param, tuple) else [param])


def _opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, [])


def _is_float(variable: Any) -> bool:
    return jnp.issubdtype(getattr(variable.aval, "dtype", bool), jnp.floating)


def _read(closed: Any, known: dict[int, Facts]) -> Facts:
    """The facts of a jaxpr, and of all inside it."""
    if id(closed) in known:
        return known[id(closed)]
    jaxpr, constants = _opened(closed)
    constants, numbers = list(constants), {}  # type: ignore[var-annotated]

    def name(variable: Any) -> str:
        if isinstance(variable, core.Literal):
            constants.append(variable.val)
            return str(variable.aval)
        return f"{numbers.setdefault(variable, len(numbers))}{variable.aval}"

    lines, parts = list(map(name, [*jaxpr.constvars, *jaxpr.invars])), []
    for equation in jaxpr.eqns:
        kind, params = equation.primitive.name, equation.params
        inner = [_read(x, known) for x in _inner(equation)]
        plain = {k: x for k, x in params.items() if not (callable(x) or _is_jaxpr(x))}
        # A call's settings may hold addresses, and say little that its jaxpr does not.
        plain = {k: x for k, x in plain.items() if not inner or isinstance(x, int)}
        lines += [kind, str(plain), *map(name, [*equation.invars, *equation.outvars])]
        floats = bool(equation.invars) and _is_float(equation.invars[0])
        casts = floats and kind == "convert_element_type"
        wide = casts and equation.invars[0].aval.dtype == np.float64
        own = Facts(
            draws=kind in _DRAWS,
            jumps=(floats and kind in _JUMPS) or (casts and not _is_float(equation.outvars[0])),
            casts_down=wide
            and not equation.invars[0].aval.weak_type
            and params["new_dtype"] == np.float32,
            calls_back=kind in ("pure_callback", "io_callback"),
            has_rules=kind.startswith("custom_") or kind.startswith("debug_"),
            factorises=kind in _LAPACK,
            substeps=params.get("length", 1) * max((x.substeps for x in inner), default=1),
            width=max([1, *(math.prod(getattr(x.aval, "shape", ())) for x in equation.outvars)]),
        )
        parts += [own, *inner]
    lines += map(name, jaxpr.outvars)
    known[id(closed)] = Facts(digest(constants, " ".join(lines))).join(*parts)
    return known[id(closed)]


def _follow(jaxpr: Any, marks: list[bool]) -> tuple[bool, list[bool]]:
    """Whether it draws without any marked input, and which of its outputs depend on one."""
    marked, draws = {id(x) for x, mark in zip(jaxpr.invars, marks, strict=True) if mark}, False
    for equation in jaxpr.eqns:
        given, inner = [id(x) in marked for x in equation.invars], list(_inner(equation))
        found = [any(given)] * len(equation.outvars)
        if equation.primitive is core.primitives.jit_p:
            own, found = _follow(_opened(inner[0])[0], given)
        else:
            own = not any(given) and (
                equation.primitive.name in _DRAWS or any(_read(x, {}).draws for x in inner)
            )
        marked |= {id(x) for x, mark in zip(equation.outvars, found, strict=True) if mark}
        draws |= own
    return draws, [id(x) in marked for x in jaxpr.outvars]


def owed_to_first(closed: Any, first: Any) -> list[Any]:
    """All that a jaxpr's first input passes on to whatever also depends on the other inputs."""
    passed: list = []

    def run(closed: Any, inputs: list) -> list:
        """Each value is None if it is unknown, or comes with whether the first input moves it."""
        jaxpr, constants = _opened(closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {x: (y, False) for x, y in zip(jaxpr.constvars, constants, strict=True)}

        def read(variables: list) -> list:
            return [(x.val, False) if isinstance(x, core.Literal) else values[x] for x in variables]

        for equation in jaxpr.eqns:
            given, found = read(equation.invars), [None] * len(equation.outvars)
            if all(x is not None for x in given):
                variables = list({x: 0 for x in equation.invars if not isinstance(x, core.Literal)})
                alone = jaxpr.replace(
                    constvars=[],
                    invars=variables,
                    outvars=equation.outvars,
                    eqns=[equation],
                    debug_info=jaxpr.debug_info.with_unknown_names(),
                )
                outputs = jax.core.eval_jaxpr(alone, [], *(values[x][0] for x in variables))
                found = [(x, any(moved for _, moved in given)) for x in outputs]  # type: ignore[misc]
            elif equation.primitive is core.primitives.jit_p:
                found = run(next(_inner(equation)), given)
            else:
                passed.extend(given)
            values |= zip(equation.outvars, found, strict=True)
        return read(jaxpr.outvars)

    passed += run(closed, [(first, True), *[None] * (len(closed.in_avals) - 1)])
    return list({id(x[0]): x[0] for x in passed if x is not None and x[1]}.values())


def _forget(array: np.ndarray) -> bool:
    """Make JAX convert a NumPy array anew, and say whether it had kept this conversion.

    JAX keeps what it made of a 64-bit array for as long as any trace holds the result, and hands it
    out again even after the array was edited or the precision was changed. Its entry hangs on a
    weak reference, whose callback drops it.
    """
    entries = [x for x in weakref.getweakrefs(array) if x.__callback__ is not None]
    for entry in entries:
        entry.__callback__(entry)
    return bool(entries)


class Program:
    """`function` as it computes now, for arguments of these shapes and types.

    Stopped gradients are let through: an environment stops them to suit a learner, but a capacity's
    slopes must be those of the dynamics.

    Attributes:
        closure: The traced values that the function closed over.
        converted: Whether it holds NumPy arrays that JAX converted, perhaps long ago.
    """

    def __init__(self, function: Callable, *arguments: Any) -> None:
        # A new function, since JAX would find an old one in its cache.
        traced, shapes = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*arguments)
        self.shapes, self.converted, self._copies = shapes, False, {}  # type: ignore[var-annotated]
        self.jaxpr = self._copy(traced)
        self.closure = [x for x in self.jaxpr.consts if isinstance(x, jax.core.Tracer)]
        self.facts = _read(self.jaxpr, {})
        del self._copies

    def _copy(self, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            self.converted |= _forget(x)
            return x.copy()
        if isinstance(x, core.Literal) and isinstance(x.val, np.ndarray):
            return core.Literal(self._copy(x.val), x.aval)
        if type(x) is tuple and any(map(_is_jaxpr, x)):
            return tuple(map(self._copy, x))
        if not _is_jaxpr(x):
            return x
        if id(x) not in self._copies:
            jaxpr, constants = _opened(x)
            copy = jaxpr.replace(eqns=list(map(self._copy_equation, jaxpr.eqns)))
            if isinstance(x, core.ClosedJaxpr):
                copy = x.replace(jaxpr=copy, consts=list(map(self._copy, constants)))
            self._copies[id(x)] = copy
        return self._copies[id(x)]

    def _copy_equation(self, equation: Any) -> Any:
        stops = equation.primitive is core.primitives.stop_gradient_p
        return equation.replace(
            primitive=core.primitives.copy_p if stops else equation.primitive,
            invars=list(map(self._copy, equation.invars)),
            params={key: self._copy(x) for key, x in equation.params.items()},
        )

    def __call__(self, *arguments: Any, closure: Iterable[Any] = ()) -> Any:
        """`closure` takes the place of its own."""
        given = iter(list(closure) or self.closure)
        consts = [next(given) if isinstance(x, jax.core.Tracer) else x for x in self.jaxpr.consts]
        flat = jax.core.eval_jaxpr(self.jaxpr.jaxpr, consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), flat)

    @property
    def embeds(self) -> bool:
        """Whether this float64 program can be compiled inside a float32 one.

        JAX traces some operations, such as argmax, once more while it compiles, and then narrows.
        """

        if self.facts.digest not in _embedding:
            _embedding[self.facts.digest] = self._lowers()
        return _embedding[self.facts.digest]

    def _lowers(self) -> bool:
        def on_two() -> Any:
            with jax.enable_x64():
                return jax.vmap(self)(
                    [jnp.zeros((2, *x.shape), x.dtype) for x in self.jaxpr.in_avals]
                )

        try:
            with (
                jax.enable_x64(False),
                jax.core.eval_context(),
                warnings.catch_warnings(action="error"),
            ):
                jax.jit(on_two).lower()
        except Exception:
            return False
        return True

    def inputs_of(self, outputs: Iterable[bool] | None = None) -> list[bool]:
        """For each leaf of the arguments, whether these leaves of the result depend on it."""
        jaxpr = self.jaxpr.jaxpr
        wanted = [True] * len(jaxpr.outvars) if outputs is None else list(outputs)
        return partial_eval.dce_jaxpr(jaxpr, wanted)[1]

    def draws_without(self, index: int, outputs: Iterable[bool]) -> bool:
        """Whether these leaves of the result take random numbers that owe nothing to that input."""
        jaxpr = partial_eval.dce_jaxpr(self.jaxpr.jaxpr, list(outputs), instantiate=True)[0]
        return _follow(jaxpr, [k == index for k in range(len(jaxpr.invars))])[0]
