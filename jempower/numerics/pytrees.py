"""Types for arrays and trees of them, and a quick copy of a module."""

from typing import Any

import equinox as eqx

# Kernels return JAX arrays, and calls that finish on the host return NumPy arrays.
type AnyArray = Any
type PyTree = Any


def replaced[Module: eqx.Module](module: Module, /, **changes: Any) -> Module:
    """A copy with these fields, made without its constructor and Equinox's slow checks."""
    new = object.__new__(type(module))
    vars(new).update(vars(module), **changes)
    return new
