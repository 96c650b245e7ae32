"""The cache of compiled kernels.

A kernel holds a few hundred memory mappings, of which Linux allows a process about 65,000, and
`jax.jit` keeps all that it compiled for a function for as long as that function lives. So each
kernel gets a function of its own, and only those that were used last are kept.
"""

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jempower import checks
from jempower.numerics import xla
from jempower.runtime import devices

MOST_KERNELS = 48

_cache: collections.OrderedDict[Any, "Kernel"] = collections.OrderedDict()
_lock = threading.Lock()


class Kernel:
    """`function(*arguments, **static)` for arguments of one structure, shape and type."""

    def __init__(self, function: Callable, structure: Any, static: dict, options: Any) -> None:
        @checks.standard_promotion()
        def flat(*leaves: Any) -> Any:
            return function(*jax.tree.unflatten(structure, leaves), **static)

        flat.__name__ = static.get("function", function).__name__.lstrip("_")
        self._jitted = jax.jit(flat, compiler_options=options)
        self._compiling, self.is_compiled = threading.Lock(), False

    def __call__(self, *leaves: Any) -> Any:
        if self.is_compiled:
            return self._jitted(*leaves)
        with self._compiling:  # Other threads wait, rather than compile it too.
            found, self.is_compiled = self._jitted(*leaves), True
        return found

    def shapes(self, *leaves: Any) -> Any:
        return self._jitted.eval_shape(*leaves)

    def compile(self, *leaves: Any) -> Any:
        """Compile it ahead of its call. Arrays may be given by their shapes."""
        with self._compiling:
            return self._jitted.lower(*leaves).compile()


class Call:
    """A kernel with its arguments, to run or to compile.

    Args:
        arguments: Pytrees of arrays.
        one_core: Whether it is small enough that a CPU should keep it to one core.
        quickly: Whether to compile it quickly, at some cost in speed.
        **static: Hashable settings.
    """

    def __init__(
        self,
        function: Callable,
        /,
        *arguments: Any,
        one_core: bool = True,
        quickly: bool = True,
        **static: Any,
    ) -> None:
        leaves, structure = jax.tree.flatten(arguments)
        self.leaves, self.one_core = list(map(checks.narrowed, leaves)), one_core
        # Only the outermost function may have options.
        tuned = devices.platform() == "cpu" and not checks.under_trace()
        types = tuple((getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in self.leaves)
        key: tuple = function, structure, types, *static.items(), tuned, one_core, quickly
        key += jax.enable_x64.value, devices.in_lockstep(), devices.is_hopper()
        self.key = key
        with _lock:
            if (kernel := _cache.pop(key, None)) is None:
                options = xla.cpu_options(one_core, quickly) if tuned else None
                kernel = Kernel(function, structure, static, options)
            _cache[key] = self.kernel = kernel
            if len(_cache) > MOST_KERNELS:
                _cache.popitem(last=False)

    def run(self) -> Any:
        return self.kernel(*self.leaves)

    def shapes(self) -> Any:
        return self.kernel.shapes(*self.leaves)

    def compile(self) -> Any:
        return self.kernel.compile(*self.leaves)


def kernel(function: Callable) -> Callable:
    """Like `jax.jit`, through this cache. Keyword arguments are static."""

    @functools.wraps(function)
    def run(*arguments: Any, **static: Any) -> Any:
        return Call(function, *arguments, **static).run()

    return run


def ahead(calls: Iterable[Call]) -> Iterator[Any]:
    """Their results. Each runs while the one before is being used."""
    launched = itertools.chain((call.run() for call in calls), [None])
    return (result for result, _ in itertools.pairwise(launched))
