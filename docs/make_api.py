"""Writes api.md from the docstrings of the public names.

python docs/make_api.py
"""

import inspect
import pkgutil
import re
from pathlib import Path

import jempower

PAGE = Path(__file__).with_name("api.md")
# Beside what the constructors return, users meet these.
UNLISTED = {"jempower": ["models.propagation.Prediction"], "jempower.gp": ["logs.Log"]}
BUILT = {"Box", "Environment", "Grid", "Plan", "Simulator", "TabularMDP"}
BUILT |= {"ClosedLoop", "Cumulative", "Effective", "Linearised", "OpenLoop"}
# Public in Python's sense, but only for other parts of the package.
INTERNAL = {
    "as_states",
    "branch",
    "completed",
    "at",
    "defers",
    "doubt",
    "factorises",
    "for_member",
    "for_sweep",
    "lacks_gradient",
    "noise_std",
    "observed_size",
    "perturbed",
    "prepare_exactly",
    "ready",
    "require_list",
    "sees_state",
    "sizes",
    "successors",
    "swept",
    "with_gradient",
    "fallback",
    "options",
    "entries",
    "relearned",
    "room",
    "stages",
    "state_names",
}


def signature(function):
    """Without annotations, which differ between versions of their libraries."""
    parts = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parts if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare))


def markdown(docstring):
    """Args and Attributes become lists."""
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(docstring))
    text = re.sub(r"^ {4}([\w*]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    return re.sub(r"^Returns:\n +", "Returns: ", text, flags=re.MULTILINE).replace("\n    ", "\n")


def members(kind):
    """The documented methods and properties that jempower gives a class."""
    for name, member in inspect.getmembers_static(kind):
        function = getattr(member, "fget", getattr(member, "__func__", member))
        own = inspect.isfunction(function) and function.__module__.startswith("jempower")
        if own and function.__doc__ and not name.startswith("_") and name not in INTERNAL:
            inherited = name not in vars(kind) and kind.__base__ in (
                jempower.Simulator,
                jempower.Quantity,
                jempower.control.Agent,
            )
            if not inherited:
                yield name + ("" if isinstance(member, property) else signature(function)), function


def entry(name, thing):
    built = inspect.isfunction(thing) or name in BUILT
    called = thing if inspect.isfunction(thing) else thing.__init__
    yield f"### {name}"
    if built:
        yield f"`{name}{signature(called)}`"
    yield markdown(thing.__doc__)
    if name == "Status":
        yield "\n".join(f"- `{status.name}`: {status.message}" for status in thing)
    for head, function in members(thing) if inspect.isclass(thing) else ():
        yield f"**`.{head}`** {markdown(function.__doc__)}"


def blocks():
    yield "# API reference"
    yield "Made from the docstrings by `python docs/make_api.py`."
    packages = [getattr(jempower, name) for name in jempower.__all__]
    for module in jempower, *filter(inspect.ismodule, packages):
        yield f"## {module.__name__}"
        things = {name: getattr(module, name) for name in module.__all__}
        for path in UNLISTED.get(module.__name__, ()):
            things[path.rpartition(".")[2]] = pkgutil.resolve_name(f"{module.__name__}.{path}")
        for name in sorted(things, key=lambda name: (name[0].isupper(), name)):
            if not inspect.ismodule(things[name]):
                yield from entry(name, things[name])


def page():
    return "\n\n".join(blocks()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
