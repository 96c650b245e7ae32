"""Empowerment with error bounds, on JAX.

Names load on first use, so that the command's help needs no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from jempower import control as control
    from jempower import exploration as exploration
    from jempower import gp as gp
    from jempower import plot as plot
    from jempower import quantities as quantities
    from jempower import systems as systems
    from jempower.base import Model as Model
    from jempower.base import Quantity as Quantity
    from jempower.channels.discrete import capacity as capacity
    from jempower.channels.gaussian import gaussian_mixture_capacity as gaussian_mixture_capacity
    from jempower.channels.plans import Plan as Plan
    from jempower.checks import TooLargeError as TooLargeError
    from jempower.maps.files import load_map as load_map
    from jempower.maps.grid import Grid as Grid
    from jempower.maps.hubs import hubs as hubs
    from jempower.maps.information import mutual_information as mutual_information
    from jempower.maps.result import EmpowermentMap as EmpowermentMap
    from jempower.maps.run import empowerment_map as empowerment_map
    from jempower.models.box import Box as Box
    from jempower.models.environment import Environment as Environment
    from jempower.models.simulator import Simulator as Simulator
    from jempower.models.tabular import TabularMDP as TabularMDP
    from jempower.quantities.empowerment import empowerment as empowerment
    from jempower.quantities.equivalence import equivalent_actions as equivalent_actions
    from jempower.quantities.outcomes import Channel as Channel
    from jempower.quantities.outcomes import channel as channel
    from jempower.results import AccuracyWarning as AccuracyWarning
    from jempower.results import Result as Result
    from jempower.results import Status as Status

_SUBPACKAGES = ("control", "exploration", "gp", "plot", "quantities", "systems")
_HOMES = {
    "AccuracyWarning": "results",
    "Channel": "quantities.outcomes",
    "channel": "quantities.outcomes",
    "Box": "models.box",
    "EmpowermentMap": "maps.result",
    "Environment": "models.environment",
    "Grid": "maps.grid",
    "Model": "base",
    "Quantity": "base",
    "Plan": "channels.plans",
    "Result": "results",
    "Simulator": "models.simulator",
    "Status": "results",
    "TabularMDP": "models.tabular",
    "TooLargeError": "checks",
    "capacity": "channels.discrete",
    "empowerment": "quantities.empowerment",
    "empowerment_map": "maps.run",
    "equivalent_actions": "quantities.equivalence",
    "gaussian_mixture_capacity": "channels.gaussian",
    "hubs": "maps.hubs",
    "load_map": "maps.files",
    "mutual_information": "maps.information",
}
__all__ = [*_HOMES, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"jempower.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jempower' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"jempower.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
