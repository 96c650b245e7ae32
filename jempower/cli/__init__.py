"""The `jempower` command. This module only declares it, so that help needs no JAX."""

import gc
import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace as Request
from typing import Annotated, Any

import typer
from typer import Argument, Option

import jempower
from jempower.cli import cache, cluster

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)

ModelName = Annotated[
    str,
    Argument(
        help="pendulum, acrobot, cartpole, bicycle, taxi, box, chain, MODEL.nc, MAZE.txt, "
        "MAZE.map, gym:ID or FILE.py:NAME."
    ),
]
Hold = Annotated[int | None, Option(help="Steps for which each action is repeated.")]
Noise = Annotated[
    str | None,
    Option(
        "--noise",
        "--sensor-std",
        metavar="STD[,STD...]",
        help="The sensor's standard deviation: one value, or one for each dimension.",
    ),
]
Tol = Annotated[float | None, Option(help="The error asked for, in nats.")]
Budget = Annotated[
    int | None, Option(help="For long horizons, the most prefixes to extend: a lower bound.")
]
Param = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="A value to build the model with. Repeatable."),
]
Power = Annotated[
    float | None, Option(help="Use continuous actions, with this limit on their power.")
]
InBox = Annotated[bool, Option("--box", help="Use every action in the range of the listed ones.")]
Which = Annotated[
    str | None,
    Option(metavar="NAME", help="open-loop; or for a table closed-loop, cumulative or effective."),
]
Discount = Annotated[float | None, Option(help="For the quantities of tables. Default: 0.9.")]
Reward = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="For cumulative: a line for each state, of 1 number or one an action."
    ),
]
Weight = Annotated[float | None, Option(help="For cumulative: the reward for one nat. Default: 1.")]
Float64 = Annotated[bool, Option("--float64", help="Compute in double precision.")]
Force = Annotated[bool, Option("--force", help="Replace files that this command did not write.")]
Seed = Annotated[int, Option(help="Decides ties and noise.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"jempower {jempower.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Empowerment with error bounds, on JAX."""


@app.command("map")
def map_(
    model: ModelName,
    grid: Annotated[
        str | None, Option(metavar="N[xM]", help="Points on each axis. Default: 100.")
    ] = None,
    axis: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=LOW:HIGH[:N]",
            help="The range of one dimension, or NAME=VALUE to hold it. Repeatable.",
        ),
    ] = None,
    horizon: Annotated[
        int | None, Option(help="Actions in a sequence. Default: 3, or 5 for acrobot and box.")
    ] = None,
    hold: Hold = None,
    noise: Noise = None,
    tol: Tol = None,
    budget: Budget = None,
    power: Power = None,
    box: InBox = False,
    quantity: Which = None,
    discount: Discount = None,
    reward: Reward = None,
    weight: Weight = None,
    param: Param = None,
    policy: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="For effective: a line of chances for each state. Default: even."
        ),
    ] = None,
    sweep: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=LOW:HIGH:N",
            help="An extra axis over a parameter or sensor_std; or NAME=A,B,C. Repeatable.",
        ),
    ] = None,
    panel: Annotated[
        list[str] | None,
        Option(metavar="NAME", help='A panel to draw, like "in the car, bound for G". Repeatable.'),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            "--out",
            "-o",
            help="FILE.nc, or RUN.zarr to write as it goes and to resume. The PNG goes beside it. "
            "Default: MODEL.nc.",
        ),
    ] = None,
    bits: Annotated[bool, Option("--bits", help="Draw and print in bits, not nats.")] = False,
    float64: Float64 = False,
    coordinator: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="For several processes: where the first one listens."),
    ] = None,
    processes: Annotated[
        int | None, Option(help="How many share the map. Default: as SLURM or MPI says.")
    ] = None,
    process_id: Annotated[int | None, Option(help="Which this one is, from 0.")] = None,
    force: Force = False,
) -> None:
    """Map a model's empowerment on all devices, and write it with a picture."""
    cluster.join(coordinator, processes, process_id)
    _run("mapping", locals())


@app.command()
def fit(
    log: Annotated[Path, Argument(help="A CSV file of transitions, or of a time series.")],
    state: Annotated[str, Option(metavar="NAME,...", help="The state's columns.")],
    action: Annotated[str, Option(metavar="NAME,...", help="The action's columns.")],
    noise: Annotated[
        str,
        Option(
            "--noise",
            "--sensor-std",
            metavar="STD[,STD...]",
            help="The resolution at which maps tell outcomes apart, in the state's units.",
        ),
    ],
    next_state: Annotated[
        str | None,
        Option("--next", metavar="NAME,...", help="The next state's columns. Default: next_NAME."),
    ] = None,
    episode: Annotated[
        str | None,
        Option(metavar="NAME", help="A time series' episode column, or none. Default: episode."),
    ] = None,
    time: Annotated[
        str | None, Option(metavar="NAME", help="A time series' time column. Default: time.")
    ] = None,
    angle: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=PERIOD]",
            help="A state column that is an angle; or NAME=COS:SIN to join two. Repeatable.",
        ),
    ] = None,
    terminated: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The column that marks failures, or none. Default: terminated."
        ),
    ] = None,
    fail: Annotated[
        list[str] | None,
        Option(metavar="NAME=LOW:HIGH", help="A state fails outside these bounds. Repeatable."),
    ] = None,
    lags: Annotated[
        int | None, Option(help="Earlier steps that the next state depends on. Default: as found.")
    ] = None,
    limit: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=LOW:HIGH",
            help="Where a state column is clipped, or none. Repeatable. Default: as in the data.",
        ),
    ] = None,
    action_set: Annotated[
        str | None,
        Option(
            metavar="A,B,...",
            help="The actions to plan with; a vector is X:Y. Default: the logged ones, if few.",
        ),
    ] = None,
    process_noise: Annotated[
        bool | None,
        Option(
            "--process-noise/--measurement-noise",
            help="Whose the scatter is: the system's, or the measurements'. Default: as found.",
        ),
    ] = None,
    max_centres: Annotated[int, Option(help="The most inducing points.")] = 1024,
    check_excitation: Annotated[
        bool, Option(help="Refuse a log whose actions are a function of the state.")
    ] = True,
    out: Annotated[
        Path | None, Option("--out", "-o", help="The model's file. Default: LOG-model.nc.")
    ] = None,
    force: Force = False,
) -> None:
    """Learn dynamics from a log, and write a model that the other commands take."""
    _run("fitting", locals())


@app.command()
def control(
    model: ModelName,
    start: Annotated[
        str | None,
        Option(metavar="X[,X...]", help="The first state. Default for built-in systems: hanging."),
    ] = None,
    steps: Annotated[int | None, Option(help="The length of the episode.")] = None,
    horizon: Annotated[int | None, Option(help="Actions in a sequence.")] = None,
    hold: Hold = None,
    noise: Noise = None,
    tol: Tol = None,
    budget: Budget = None,
    power: Power = None,
    box: InBox = False,
    quantity: Which = None,
    discount: Discount = None,
    reward: Reward = None,
    weight: Weight = None,
    param: Param = None,
    seed: Seed = 0,
    out: Annotated[
        Path | None,
        Option("--out", "-o", help="The NetCDF file, with a PNG. Default: MODEL-control.nc."),
    ] = None,
    animate: Annotated[Path | None, Option(metavar="FILE.gif", help="Write an animation.")] = None,
    float64: Float64 = False,
    force: Force = False,
) -> None:
    """Control a system by empowerment alone, and write its trajectory and a picture."""
    _run("controlling", locals())


@app.command()
def explore(
    model: ModelName,
    explorer: Annotated[
        str | None,
        Option(
            metavar="NAME,...",
            help="For a table: random, rdia, rdia-probability, rdia-kl, planner, empowered. For a "
            "simulator: optimistic; for the pendulum also rmax.",
        ),
    ] = None,
    steps: Annotated[
        str | None, Option(metavar="N", help="For each seed, such as 5000 or 1e7.")
    ] = None,
    seeds: Annotated[int | None, Option(help="The number of runs of each explorer.")] = None,
    start: Annotated[str | None, Option(metavar="X[,X...]", help="The first state.")] = None,
    episode_steps: Annotated[
        int | None, Option(help="The steps after which it is put back at the start.")
    ] = None,
    horizon: Annotated[int | None, Option(help="Of an explorer's empowerment.")] = None,
    hold: Hold = None,
    noise: Noise = None,
    param: Param = None,
    seed: Seed = 0,
    out: Annotated[
        Path | None, Option("--out", "-o", help="The NetCDF file. Default: MODEL-exploration.nc.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="The picture. Default: a PNG beside --out.")
    ] = None,
    force: Force = False,
) -> None:
    """Compare explorers, and write their learning curves and the states that they visited."""
    _run("exploring", locals())


def _run(module: str, arguments: dict[str, Any]) -> None:
    _set_up_jax(arguments.get("float64", False))
    command = importlib.import_module(f"jempower.cli.{module}")
    command.run(Request(**arguments))


def _set_up_jax(float64: bool) -> None:
    os.environ["MPLBACKEND"] = "agg"
    gc.set_threshold(100_000)  # Collecting during imports and tracing takes a fifth of a short run.
    import jax

    if float64:
        jax.config.update("jax_enable_x64", True)
    cache.use()


def main() -> None:
    """Run the command. Any failure is one line, unless JEMPOWER_TRACEBACK is set."""
    from jempower.cli.errors import one_line

    try:
        code = app(prog_name="jempower", args=sys.argv[1:] or ["--help"], standalone_mode=False)
    except Exception as error:
        if os.environ.get("JEMPOWER_TRACEBACK"):
            raise
        print(f"error: {one_line(error)}", file=sys.stderr)
        code = getattr(error, "exit_code", 1)
    gc.freeze()  # Or the last collection would visit all that JAX has made.
    sys.exit(code)
