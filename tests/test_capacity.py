import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr

import jempower as jem

Z_CHANNEL = [[1, 0], [0.5, 0.5]]
NEARLY_USELESS = [[0.5, 0.5], [0.501, 0.499], [0.51, 0.49]]
CLOSED_FORMS = [
    ([[1, 0]] * 100 + [[0, 1]], math.log(2)),
    (Z_CHANNEL, math.log(1.25)),
    ([[1, 0], [0.5, 0.5], [0, 1]], math.log(2)),
    ([[1, 0, 0], [0, 1, 0]], math.log(2)),
    (NEARLY_USELESS, 5.00058e-5),
    ([[0.2, 0.8]], 0),
    ([[0.2, 0.8]] * 3, 0),
    ([[1], [1]], 0),
    ([[0.9, 0.1], [0.1, 0.9]], math.log(2) + 0.9 * math.log(0.9) + 0.1 * math.log(0.1)),
]


def random_channel(seed, shape):
    rng = np.random.default_rng(seed)
    rows = rng.random(shape) ** rng.choice([0.05, 1, 4, 30]) * (
        rng.random(shape) < rng.uniform(0.2, 1.5)
    )
    rows[:, 0] += 1e-3
    rows[1] = rows[0] * (1 + rng.choice([0, 1e-3, 1]) * rng.random(shape[1]))
    return rows / rows.sum(1, keepdims=True)


@pytest.mark.parametrize(("channel", "expected"), CLOSED_FORMS)
def test_closed_forms(channel, expected):
    result = jem.capacity(channel)
    assert result.converged
    assert abs(result.value - expected) <= result.error <= 1e-5


def test_best_distributions():
    assert jem.capacity(Z_CHANNEL).distribution == pytest.approx([0.6, 0.4], abs=1e-3)
    assert jem.capacity(CLOSED_FORMS[0][0]).distribution[-1] == pytest.approx(0.5, abs=1e-3)


def test_nearly_useless_channel_in_few_iterations():
    with jax.enable_x64():
        result = jem.capacity(NEARLY_USELESS, tol=1e-12, max_iterations=300)
    assert float(result.value) == pytest.approx(5.00058e-5, abs=1e-10)


@given(st.integers(0, 10**6), st.sampled_from([(2, 9), (7, 3), (40, 25)]), st.booleans())
def test_error_covers_an_independent_answer(seed, shape, float64):
    channel = random_channel(seed, shape)
    with jax.enable_x64(float64):
        result = jax.device_get(jem.capacity(channel, tol=1e-10 if float64 else None))
    assert result.converged
    assert abs(float(result.value) - reference.capacity(channel, 1e-13)[0]) <= result.error + 1e-13
    weights = result.distribution.astype(float) / result.distribution.sum(dtype=float)
    assert weights @ rel_entr(channel, weights @ channel).sum(1) == pytest.approx(
        result.value, abs=2e-6
    )


@pytest.mark.parametrize("shape", [(600, 500), (20_000, 4), (4, 200_000)])
def test_rounding_is_covered_on_large_channels(shape):
    channel = np.random.default_rng(0).dirichlet(np.full(shape[1], 0.3), shape[0])
    result = jem.capacity(channel)
    with jax.enable_x64():
        exact = float(jem.capacity(channel, tol=1e-7).value)
    assert abs(float(result.value) - exact) <= result.error <= 1e-5


@pytest.mark.parametrize("copies", [120, 3000, 100_000])
def test_rounding_does_not_pile_up_over_equal_rows_or_columns(copies):
    tall = np.array([[1, 0]] * copies + [[0.5, 0.5]])
    wide = np.repeat(Z_CHANNEL, copies, axis=1) / copies
    for result in map(jem.capacity, (tall, wide)):
        assert abs(float(result.value) - math.log(1.25)) <= result.error <= 1e-5


def test_unreachable_tolerance_says_so():
    with pytest.warns(jem.AccuracyWarning, match="float64"):
        result = jem.capacity(Z_CHANNEL, tol=1e-10)
    assert result.status == jem.Status.PRECISION_LIMIT
    assert abs(result.value - math.log(1.25)) <= result.error < 1e-5


def test_warm_start_saves_iterations_and_revives_dropped_actions():
    channel = np.random.default_rng(1).dirichlet(np.ones(25), 40)
    with pytest.warns(jem.AccuracyWarning, match="iterations"):
        assert jem.capacity(channel, max_iterations=3).status == jem.Status.ITERATION_LIMIT
    exact, best = reference.capacity(channel)
    assert jem.capacity(channel, start=best, max_iterations=3).converged
    assert jem.capacity(channel, start=np.eye(40)[0]).value == pytest.approx(exact, abs=1e-5)


def test_one_bad_channel_under_vmap_spoils_only_itself():
    batch = jnp.array([Z_CHANNEL, [[1, 0], [0.5, 0.6]], [[1, 0], [np.nan, 1]], [[1, 0], [-1, 2]]])
    results = jax.jit(jax.vmap(jem.capacity))(batch)
    assert results.value[0] == pytest.approx(math.log(1.25), abs=1e-5)
    assert np.isnan(results.value[1:]).all()
    assert results.status.tolist() == [0] + [jem.Status.INVALID_INPUT] * 3
    assert results.converged.tolist() == [True, False, False, False]


def test_gradient_matches_the_closed_form_and_refuses_second_order():
    def binary_symmetric(flip):
        return jem.capacity(jnp.array([[1 - flip, flip, 0], [flip, 1 - flip, 0]])).value

    assert jax.grad(binary_symmetric)(0.1) == pytest.approx(math.log(0.1 / 0.9), abs=1e-4)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        jax.grad(jax.grad(binary_symmetric))(0.1)


def test_a_new_tolerance_compiles_nothing(compilations):
    jem.capacity(Z_CHANNEL)
    compilations.clear()
    jem.capacity(Z_CHANNEL, tol=1e-3)
    assert not compilations


@pytest.mark.parametrize(
    ("channel", "options", "message"),
    [
        ([0.5, 0.5], {}, r"shape \[action, outcome\], got shape \(2,\)"),
        (np.zeros((0, 2)), {}, "shape"),
        ([[1, 0], [0.5]], {}, "rectangular"),
        ([[1, 0], [0.5, 0.4]], {}, "row 1 sums to 0.9$"),
        ([[1, 0.5], [0, 0.5]], {}, "transpose"),
        ([[1, 0], [np.nan, 1]], {}, "row 1 holds nan"),
        ([[1.5, -0.5]], {}, "negative"),
        ([["a", "b"]], {}, "real numbers"),
        (Z_CHANNEL, {"tol": 0}, "tol must be positive"),
        (Z_CHANNEL, {"start": [1, 1]}, "start must be a distribution"),
        (Z_CHANNEL, {"start": [1]}, r"shape \(2,\)"),
    ],
)
def test_bad_input(channel, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jem.capacity(channel, **options)
