"""Length scales, amplitudes and noise by the marginal likelihood. Only this module uses GPJax."""

import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jempower.gp import posterior as gp
from jempower.gp.posterior import Hyperparameters, Periods
from jempower.gp.transitions import Transitions, spread
from jempower.runtime import devices

# The likelihood is that of a random sample of the rows. Each size costs a compilation.
SAMPLE_SIZES = (64, 128, 256, 416, 640)
# In deviations of the data. The least noise and the greatest amplitude keep the variance, which is
# a difference of two numbers as large as the amplitude's square, accurate in float64.
LENGTHS, AMPLITUDES, NOISE = (1e-2, 1e3), (1e-3, 30.0), (1e-3, 3.0)
# A weak prior, as deviations of the logarithms, decides what the data leaves open.
PRIOR_LENGTH, PRIOR_WIDTH = 2.0, 2.0
MAX_ITERATIONS = 200
# The fit has converged when the log likelihood's gradient, for each row, is below this.
GRADIENT_TOL = 2e-4
JITTER = 1e-12


def _bounds(inputs: int) -> np.ndarray:
    return np.log([*[LENGTHS] * inputs, AMPLITUDES, NOISE]).T


def _logs(free: Array) -> Array:
    low, high = _bounds(len(free) - 2)
    return low + (high - low) * jax.nn.sigmoid(free / (high - low) * 4)


def _free(values: np.ndarray) -> np.ndarray:
    low, high = _bounds(len(values) - 2)
    share = np.clip((np.log(values) - low) / (high - low), 0.02, 0.98)
    return np.log(share / (1 - share)) * (high - low) / 4


@functools.cache
def _optimiser() -> Callable:
    with warnings.catch_warnings():  # In a notebook it asks for widgets, which are not used here.
        warnings.filterwarnings("ignore", "IProgress not found")
        import gpjax  # Late, since importing it takes seconds and starts the XLA backend.
    import optax

    def loss(free: Array, x: Array, y: Array, count: Array, columns: Array) -> Array:
        logs = _logs(free)
        lengths, amplitude, noise = jnp.exp(logs[:-2]), jnp.exp(logs[-2]), jnp.exp(logs[-1])
        # Padding rows lie far apart along one more feature, so each adds a known term.
        rows = jnp.arange(len(x))
        x = jnp.column_stack([x, 100.0 * rows * (rows >= count)])
        kernel = gpjax.kernels.RBF(
            lengthscale=jnp.append(lengths[columns], 1.0), variance=amplitude**2
        )
        prior = gpjax.gps.Prior(kernel, gpjax.mean_functions.Zero(), jitter=JITTER)
        model = prior * gpjax.likelihoods.Gaussian(obs_stddev=noise)
        likelihood = gpjax.objectives.conjugate_mll(model, gpjax.Dataset(x, y[:, None]))
        likelihood += (len(x) - count) * 0.5 * jnp.log(amplitude**2 + noise**2 + JITTER)
        surprise = 0.5 * (((logs[:-2] - np.log(PRIOR_LENGTH)) / PRIOR_WIDTH) ** 2).sum()
        return (surprise - likelihood) / count

    @jax.jit
    def optimise(free: Array, *data: Array) -> tuple[Array, Array, Array]:
        def objective(free: Array) -> Array:
            value = loss(free, *data)
            return jnp.where(jnp.isnan(value), jnp.inf, value)

        search = optax.scale_by_zoom_linesearch(12, initial_guess_strategy="one")
        solver = optax.lbfgs(linesearch=search)

        def advance(carry: tuple) -> tuple:
            free, state, _ = carry
            value, slope = optax.value_and_grad_from_state(objective)(free, state=state)
            move, state = solver.update(
                slope, state, free, value=value, grad=slope, value_fn=objective
            )
            return free + move, state, value - optax.tree.get(state, "value")

        def steepness(state: tuple) -> Array:
            return jnp.abs(optax.tree.get(state, "grad")).max()

        def unfinished(carry: tuple) -> Array:
            count = optax.tree.get(carry[1], "count")
            going = (steepness(carry[1]) > GRADIENT_TOL) & (carry[2] > 0)
            return (count == 0) | (going & (count < MAX_ITERATIONS))

        free, state, _ = lax.while_loop(unfinished, advance, (free, solver.init(free), jnp.inf))
        # A line search that rounding stops, this near the top, has arrived too.
        converged = steepness(state) <= 25 * GRADIENT_TOL
        return jnp.exp(_logs(free)), optax.tree.get(state, "value"), converged

    return optimise


def learn(
    data: Transitions,
    periods: Periods,
    used: np.ndarray,
    start: Hyperparameters | None = None,
) -> tuple[Hyperparameters, np.ndarray]:
    """The best for the `used` changes, and for each output whether the search converged."""
    scales, changes = data.scales(periods), data.changes(periods)
    columns = gp.columns(periods, len(scales))
    # Rows that repeat exactly would make any noise look impossible.
    rows = np.random.default_rng(0).permutation(len(changes))[: 16 * SAMPLE_SIZES[-1]]
    rows = rows[np.sort(np.unique(np.hstack(data.take(rows)), axis=0, return_index=True)[1])]
    size = next((n for n in SAMPLE_SIZES if n >= len(rows)), SAMPLE_SIZES[-1])
    inputs = data.take(rows).inputs(periods)
    inputs = (inputs - inputs.mean(0)) / scales[columns]

    found = []
    for k, change in enumerate(changes.T):
        usable = np.flatnonzero(used[rows, k])[:size]
        offset, unit = change[used[:, k]].mean(), spread(change[used[:, k]])
        if change[used[:, k]].std() <= 1e-13 * max(unit, np.abs(data.states[:, k]).max()):
            unit = 1e-6 * min(unit, scales[k])  # It always changes alike: little is left to doubt.
        x, y = np.zeros((size, len(columns))), np.zeros(size)
        x[: len(usable)], y[: len(usable)] = inputs[usable], (change[rows[usable]] - offset) / unit
        units = np.array([*scales, unit, unit])
        guesses = [np.array([*[length] * len(scales), 1.0, 0.1]) for length in (2.0, 0.4)]
        if start is not None:
            guesses.insert(
                0, np.array([*start.lengths[k], start.amplitudes[k], start.noise[k]]) / units
            )
        best = None
        for guess in guesses:
            with jax.enable_x64(), devices.suited_to(float64=True):
                values, loss, converged = jax.device_get(
                    _optimiser()(_free(guess), x, y, len(usable), columns)
                )
            if best is None or loss < best[0]:
                best = loss, values, converged
            # A fit that calls much of the data noise may have missed fine structure.
            if best[2] and best[1][-1] < 0.3:
                break
        assert best is not None
        found.append((best[1] * units, offset, best[2]))
    values, offsets, converged = map(np.array, zip(*found, strict=True))
    return Hyperparameters(values[:, :-2], values[:, -2], values[:, -1], offsets), converged
