"""From the command's MODEL argument to a model."""

import inspect
import runpy
import sys
from pathlib import Path
from typing import Any

from jempower import systems
from jempower.cli import errors
from jempower.lookahead.empowerment import Model

BUILT_IN = {"pendulum": systems.pendulum, "acrobot": systems.acrobot}
HORIZONS = {"acrobot": 5}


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
        known = source.params if isinstance(source.params, dict) else {}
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


def load(spec: str, params: dict[str, float]) -> tuple[Model, str]:
    """The model, and a name for its files."""
    if spec.lower() in BUILT_IN:
        return _build(BUILT_IN[spec.lower()], params, spec), spec.lower()
    path, _, name = spec.rpartition(":")
    if not path.endswith(".py") or not name:
        raise ValueError(f"unknown model {spec!r}; give {', '.join(BUILT_IN)}, or FILE.py:NAME")
    return _build(_from_file(Path(path), name), params, name), name
