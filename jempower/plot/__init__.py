"""Pictures. Each function takes matplotlib axes, or makes some, and returns them.

They read the arrays and labels of what they are given, and import none of its types. They load on
first use, since matplotlib is slow to import.
"""

import importlib
from typing import Any

_HOMES = dict.fromkeys(["animation", "episode", "phase"], "episodes")
_HOMES |= {"empowerment_map": "maps", "grid": "maps", "skills": "maps"}
_HOMES |= {"exploration": "explorations", "prediction": "predictions"}
__all__ = sorted(set(_HOMES) - {"grid"})


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jempower.plot' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jempower.plot.{_HOMES[name]}"), name)
