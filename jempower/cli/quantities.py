"""From the command's options to a quantity."""

from pathlib import Path
from typing import Any

import numpy as np

from jempower import quantities
from jempower.base import Quantity
from jempower.cli.options import Request
from jempower.quantities.empowerment import as_quantity

# The options that each takes.
OPTIONS = {
    "open-loop": ("horizon", "budget", "power"),
    "closed-loop": ("horizon", "discount"),
    "cumulative": ("discount", "reward", "weight"),
    "effective": ("discount", "policy"),
}


def _numbers(path: Path) -> np.ndarray:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return np.loadtxt(text.replace(",", " ").replace(";", " ").splitlines())
    except ValueError as error:
        raise ValueError(f"{path} must hold only numbers, with decimal points: {error}") from None


def of(request: Request, horizon: int) -> Quantity:
    """`horizon` is the default."""
    name = (request.quantity or "open-loop").lower().replace("_", "-").replace("dloop", "d-loop")
    if name not in OPTIONS:
        raise ValueError(
            f"--quantity must be one of {', '.join(OPTIONS)}, got {request.quantity!r}"
        )
    known = {key for keys in OPTIONS.values() for key in keys}
    given: dict[str, Any] = {k: x for k, x in vars(request).items() if k in known and x is not None}
    if extra := sorted(set(given) - set(OPTIONS[name])):
        takers = " or ".join(key for key, keys in OPTIONS.items() if extra[0] in keys)
        raise ValueError(f"--{extra[0]} goes with --quantity {takers}, not {name}")
    if name == "open-loop":
        return as_quantity(None, **{"horizon": horizon} | given)
    if name == "closed-loop":
        return quantities.ClosedLoop(**given or {"horizon": horizon})
    given = {key: _numbers(x) if isinstance(x, Path) else x for key, x in given.items()}
    return {"cumulative": quantities.Cumulative, "effective": quantities.Effective}[name](**given)
