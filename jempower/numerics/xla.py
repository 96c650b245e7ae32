"""The forms that XLA runs well, and its options, each with its reason.

A small edit here can change what is fused and double a kernel's time, so run the benchmarks.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, ArrayLike, Float

# Before jaxlib 0.12, a batch of LAPACK calls blocks one of XLA's threads until others have done the
# work, so that as many such batches as there are cores wait for ever.
LAPACK_BLOCKS = jax.__version_info__ < (0, 12)
LEVEL = "xla_backend_optimization_level"


@functools.cache
def cpu_options(one_core: bool, quickly: bool = True) -> dict[str, Any]:
    """For kernels on a CPU. XLA promises nothing of them, so they are dropped if it refuses."""
    # LLVM's later passes lengthen the compiling, which only a large job repays.
    options: dict[str, Any] = {LEVEL: 1 if quickly else 3}
    if LEVEL in os.environ.get("XLA_FLAGS", ""):  # The user's own choice stands.
        options.clear()
    if one_core:  # Small products are compiled inline, in the widest vectors. That gains a third.
        options |= {
            "xla_cpu_multi_thread_eigen": False,
            "xla_cpu_experimental_ynn_fusion_type": "",
            "xla_cpu_prefer_vector_width": 512,
            "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        }
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


# Whether the code that is being traced is that of one block of a GPU's threads, in Pallas.
in_block = jax.make_user_context(False)


@functools.partial(jax.jit, inline=True)
def dot(a: Array, b: Array) -> Array:
    """A matrix product at full precision.

    GPUs and TPUs would otherwise keep 8 to 11 bits of a float32. A CPU keeps all of them anyway,
    and asking it to makes matrix-vector products 15 times slower in jaxlib 0.12.
    """
    if in_block.value:  # There it is only of vectors.
        return (a * b).sum()
    return lax.platform_dependent(
        a,
        b,
        cpu=functools.partial(jnp.matmul, precision=lax.Precision.DEFAULT),
        default=functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST),
    )


def stored[Tree](arrays: Tree) -> Tree:
    """The same arrays, computed once and kept in memory.

    XLA fuses cheap operations into each loop that reads them. A gather fused into a large loop is
    redone for every element, and stops it being vectorised. On CPU an optimisation barrier is
    dropped before fusion, but a branch that the compiler cannot decide is not.
    """

    def behind_a_branch(arrays: Tree) -> Tree:
        opaque = lax.optimization_barrier(jnp.array(True))
        return lax.cond(opaque, lambda: arrays, lambda: jax.tree.map(jnp.zeros_like, arrays))

    return lax.platform_dependent(arrays, cpu=behind_a_branch, default=lambda arrays: arrays)


def column_sums(x: Float[Array, "row column"]) -> Float[Array, " column"]:
    """x.sum(0) as a product, which a CPU runs several times faster."""
    return dot(jnp.ones(len(x), x.dtype), x)


def at_least(x: Array, least: ArrayLike) -> Array:
    """max(x, least) in one instruction. jnp.maximum takes several, to pass NaN on."""
    return jnp.where(x > least, x, least)


def greatest(x: Float[Array, " entry"]) -> Float[Array, ""]:
    """x.max() where none is NaN. Compared as integers, a CPU takes many entries at once."""
    if in_block.value:
        return x.max()

    def flip(bits: Array) -> Array:
        return bits ^ ((bits >> (8 * bits.itemsize - 1)) & jnp.iinfo(bits.dtype).max)

    bits = lax.bitcast_convert_type(x, f"int{8 * x.itemsize}")
    return lax.bitcast_convert_type(flip(flip(bits).max()), x.dtype)


def natively(loop: Callable[[tuple], tuple], carry: tuple) -> tuple:
    """A loop of small work as one function of a CPU, rather than a list of kernels to interpret.

    Every read must come before any write, behind `stored`, or XLA copies the arrays at each trip.
    """
    *rest, last = jax.jit(loop)(carry)
    return *rest, set_xla_metadata(last, xla_cpu_small_call="true", inlineable="false")


def put(array: Array, index: Array, value: Any) -> Array:
    """array.at[index].set(value), in the form that XLA can compile into a scalar loop."""
    value = jnp.asarray(value, array.dtype)
    return lax.dynamic_update_index_in_dim(array, value, index.astype(jnp.uint32), 0)


def get(array: Array, index: Array) -> Array:
    """array[index], for an index that is not negative."""
    return lax.dynamic_index_in_dim(array, index.astype(jnp.uint32), keepdims=False)


def near_argmax(x: Float[Array, " entry"]) -> Array:
    """The first entry within about 0.1% of the greatest, where none is negative or NaN.

    The index rides in the last bits, since argmax itself is not vectorised.
    """
    if len(x) > 2**13:
        return jnp.argmax(x)
    low = 2 ** (len(x) - 1).bit_length() - 1
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
    return low - ((bits & ~low | low - jnp.arange(len(x), dtype=jnp.int32)).max() & low)


def after[Tree](earlier: Array, tree: Tree) -> Tree:
    """The same arrays, but not before `earlier` is ready.

    XLA runs independent work side by side, which for two batches of LAPACK calls can be a deadlock.
    """
    if not LAPACK_BLOCKS:
        return tree
    never = lax.stop_gradient(earlier).ravel()[0] == -1.2345e37
    return jax.tree.map(lambda x: jnp.where(never, jnp.zeros_like(x), x), tree)
