"""From the command's option strings to numbers and grids."""

import math
import re
from types import SimpleNamespace
from typing import Any

import jax

from jempower.base import Model
from jempower.maps.grid import Grid

DEFAULT_POINTS = 100
# A command's arguments as typed, under the names that `jempower.cli` declares.
Request = SimpleNamespace


def number(text: str, option: str) -> float:
    """A number, or a multiple of pi such as -pi, 0.5pi or pi/2. Integers stay integers."""
    word = text.strip().lower()
    try:
        if found := re.fullmatch(r"(.*?)\*?pi(?:/([1-9][\d.]*))?", word):
            factor = found[1] + "1" if found[1] in ("", "+", "-") else found[1]
            return math.pi * float(factor) / float(found[2] or 1)
        return int(word) if re.fullmatch(r"[+-]?\d+", word) else float(word)
    except ValueError:
        raise ValueError(f"{option} expected a number, got {text!r}") from None


def assignments(texts: list[str], option: str) -> dict[str, str]:
    """NAME=VALUE options as a dict."""
    found: dict[str, str] = {}
    for text in texts:
        name, equals, value = map(str.strip, text.partition("="))
        if not equals:
            raise ValueError(f"{option} expected NAME=VALUE, got {text!r}")
        if name in found:
            raise ValueError(f"{option} was given twice for {name}")
        found[name] = value
    return found


def parameters(texts: list[str]) -> dict[str, float | bool]:
    """--param options, whose values are numbers, true or false."""
    switches = {"true": True, "false": False}
    return {
        name: switches[text.lower()]
        if text.lower() in switches
        else number(text, f"--param {name}")
        for name, text in assignments(texts, "--param").items()
    }


def names(text: str) -> list[str]:
    """A list separated by commas."""
    return list(filter(None, map(str.strip, text.split(","))))


def state(model: Any, text: str | None) -> Any:
    """--start as a simulator's vector, or as the number of one of a model's states."""
    if text is None:
        raise ValueError("give the state to start from, such as --start 0,0")
    numbers = [number(part, "--start") for part in text.split(",")]
    if not model.state_ndim and len(numbers) > 1:
        raise ValueError(f"--start must be the number of one state, got {text}")
    if model.state_ndim is None and model.default_states is not None:
        count = len(jax.tree.leaves(model.default_states)[0])
        if numbers[0] not in range(count):
            raise ValueError(
                f"--start must number one of the model's {count} states, from 0; got {text}"
            )
        return jax.tree.map(lambda x: x[int(numbers[0])], model.default_states)
    return numbers if model.state_ndim else numbers[0]


def with_defaults(request: Request, defaults: dict[str, Any]) -> Request:
    """The request with these values for the options that were not given."""
    missing = {key: value for key, value in defaults.items() if getattr(request, key) is None}
    return Request(**vars(request) | missing)


def noise(text: str) -> float | list[float]:
    values = [number(part, "--noise") for part in text.split(",")]
    return values[0] if len(values) == 1 else values


def sweep(texts: list[str]) -> dict[str, Any]:
    """--sweep options as `(low, high, count)` or lists."""
    axes: dict[str, Any] = {}
    for name, text in assignments(texts, "--sweep").items():
        values = [
            number(part, f"--sweep {name}") for part in text.split(":" if ":" in text else ",")
        ]
        if ":" in text and len(values) != 3:
            raise ValueError(f"--sweep expected {name}=LOW:HIGH:N or {name}=A,B,C, got {text!r}")
        axes["sensor_std" if name == "noise" else name] = tuple(values) if ":" in text else values
    return axes


def grid(model: Model, counts_text: str | None, axes: list[str]) -> Grid:
    """The model's region with --axis applied. --grid counts the axes that give no count."""
    if counts_text and not re.fullmatch(r"\d+(\s*[x,]\s*\d+)*", counts_text.strip().lower()):
        raise ValueError(f"--grid expected N or NxM, got {counts_text!r}")
    counts = [int(n) for n in re.findall(r"\d+", counts_text or "")] or [DEFAULT_POINTS]
    changes: dict[str, Any] = {}
    for name, text in assignments(axes, "--axis").items():
        parts = tuple(number(part, f"--axis {name}") for part in text.split(":"))
        if len(parts) > 3:
            raise ValueError(f"--axis expected {name}=LOW:HIGH[:N] or {name}=VALUE, got {text!r}")
        changes[name] = parts[0] if len(parts) == 1 else parts
    return Grid.of(model, counts[0] if len(counts) == 1 else tuple(counts), **changes)
