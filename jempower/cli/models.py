"""From the command's MODEL argument to a model."""

import functools
import inspect
import re
import runpy
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jempower import gp, systems
from jempower.base import Model
from jempower.cli import errors, options
from jempower.models.box import Box
from jempower.models.tabular import TabularMDP

BUILT_IN: dict[str, Callable[..., Model]] = {
    "pendulum": systems.pendulum,
    "acrobot": systems.acrobot,
    "bicycle": systems.bicycle,
    "cartpole": systems.cartpole,
    "chain": systems.chain,
    "taxi": systems.taxi,
    "box": systems.box_world,
}
HORIZONS = {"acrobot": 5, "box": 5}


def _from_file(path: Path, name: str) -> Any:
    """Run the user's Python file, as `python FILE` would but for `__name__`."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    errors.user_files.add(str(path))
    sys.path.insert(0, str(path.resolve().parent))
    namespace = runpy.run_path(str(path), run_name=path.stem + "_model")
    if name not in namespace:
        models = [key for key, value in namespace.items() if isinstance(value, Model)]
        hint = f"; its models are {', '.join(models)}" if models else ""
        raise ValueError(f"{path} does not define {name!r}{hint}")
    return namespace[name]


def _build(source: Any, params: dict[str, float], name: str) -> Model:
    """Call a function with the parameters, or set them in a model's dict of `params`."""
    if isinstance(source, Model):
        known = getattr(source, "params", None)
        known = known if isinstance(known, dict) else {}
    elif callable(source):
        known = dict(inspect.signature(source).parameters)
        if any(p.kind is p.VAR_KEYWORD for p in known.values()):
            known |= params
    else:
        raise TypeError(
            f"{name} must be a model, or a function that returns one; got {source!r:.60}"
        )
    if unknown := [key for key in params if key not in known]:
        raise ValueError(
            f"{name} has no parameter {unknown[0]!r}; it has {', '.join(known) or 'none'}"
        )
    if isinstance(source, Model):
        return source.replace(params=known | params) if params else source
    try:
        inspect.signature(source).bind(**params)
    except TypeError as error:
        raise TypeError(
            f"{name} is a function that cannot be called to give a model ({error}); "
            "wrap a step function in jempower.Simulator"
        ) from None
    model = source(**params)
    if not isinstance(model, Model):
        raise TypeError(f"{name}() must return a model, got {model!r:.60}")
    return model


def _from_gymnasium(name: str, params: dict[str, Any]) -> TabularMDP:
    try:
        import gymnasium
    except ImportError:
        raise ImportError("gym: models need Gymnasium; run pip install gymnasium") from None
    if ":" in name:  # Gymnasium would import the module before the colon.
        raise ValueError(f"expected gym:ID, got gym:{name}; load other packages in a FILE.py:NAME")
    with warnings.catch_warnings(action="ignore"):  # They repeat the error, in colour.
        return TabularMDP.from_gymnasium(gymnasium.make(name, **params))


def _from_drawing(path: Path, params: dict[str, float]) -> Model:
    maze = _build(functools.partial(systems.grid_world, path), params, str(path))
    return maze.replace(name=path.stem)


def configure(model: Model, request: Any) -> Model:
    """The model with --hold, --noise and --box applied. A table refuses a simulator's options."""
    if model.tabular:
        for option in "grid", "axis", "hold", "noise", "power", "box":
            if getattr(request, option, None) not in (None, [], False):
                raise ValueError(f"--{option} is for simulators, and {request.model} is a table")
        return model
    noise = None if request.noise is None else options.noise(request.noise)
    changes = {
        k: x for k, x in {"hold": request.hold, "sensor_std": noise}.items() if x is not None
    }
    if getattr(request, "box", False):
        changes["actions"] = Box(model.actions.min(0), model.actions.max(0))
    return model.replace(**changes) if changes else model


def is_file(spec: str) -> bool:
    """Whether it names a learned model."""
    return spec.lower().endswith(".nc")


def require_other_file(spec: str, out: Path) -> None:
    if is_file(spec) and out.exists() and out.samefile(spec):
        raise ValueError(f"--out would overwrite the model, {spec}")


def load(spec: str, params: dict[str, float]) -> tuple[Model, str]:
    """The model, and a name for its files."""
    path, _, name = spec.rpartition(":")
    if spec.lower() in BUILT_IN:
        return _build(BUILT_IN[spec.lower()], params, spec), spec.lower()
    if spec.lower().startswith("gym:"):
        return _from_gymnasium(spec[4:], params), re.sub(r"[^\w.-]", "_", spec[4:])
    if path.endswith(".py") and name:
        model = _build(_from_file(Path(path), name), params, name)
        return (
            model if model.name or not hasattr(model, "replace") else model.replace(name=name)
        ), name
    if is_file(spec):
        return _build(gp.load(spec), params, spec), Path(spec).stem.removesuffix("-model")
    if spec.lower().endswith((".txt", ".map")):
        return _from_drawing(Path(spec), params), Path(spec).stem
    raise ValueError(
        f"unknown model {spec!r}; give {', '.join(BUILT_IN)}, MODEL.nc, MAZE.txt, gym:ID "
        "or FILE.py:NAME"
    )
