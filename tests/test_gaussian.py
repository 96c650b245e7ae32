import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from problems import product_channel, random_mixture

import jempower as jem
from jempower import gaussian_mixture_capacity as capacity
from jempower.channels import point_sets
from jempower.channels.planned import GaussianChannel
from jempower.numerics import arithmetic

PAIR = np.array([[-1.0], [1.0]]), np.full((2, 1, 1), 0.978694**2)


def cloud(seed, rows, dims, spread=2.0):
    return spread * np.random.default_rng(seed).normal(size=(rows, dims))


def test_binary_input_at_the_rate_one_half_limit():
    result = capacity(*PAIR)
    assert abs(result.value - math.log(2) / 2) <= result.error <= 1e-3
    assert result.distribution == pytest.approx([0.5, 0.5], abs=1e-3)


def test_tight_tolerance_in_float64():
    means = cloud(0, 6, 2)
    with jax.enable_x64():
        result = capacity(means, np.eye(2), tol=1e-7)
    assert result.error <= 1e-7
    assert result.value == pytest.approx(reference.gaussian_capacity(means, np.eye(2)), abs=1e-6)


def test_error_covers_independent_answers():
    """benchmarks/accuracy.py has many more, and larger ones."""
    for seed in range(1000, 1024):
        means, covariances = random_mixture(seed, most_rows=7, dims=(1, 2, 5)[seed % 3])
        result = capacity(means, covariances)
        assert result.error <= (1e-3 if means.shape[1] <= 2 else 5e-3)
        assert abs(result.value - reference.gaussian_capacity(means, covariances)) <= result.error


@pytest.mark.parametrize(("dims", "plan"), [(6, None), (8, None), (6, jem.Plan(points=32768))])
def test_products_of_many_axes_add_up(dims, plan):
    for gain in np.linspace(0.2, 2, 10):
        means, exact = product_channel(dims, gain)
        result = capacity(means, np.eye(dims), plan=plan, tol=plan and 0.02)
        assert abs(result.value - exact) <= result.error


def test_independent_channels_add_up_in_six_dimensions():
    rng = np.random.default_rng(3)
    means, variances = rng.normal(size=(6, 2)), rng.uniform(0.2, 2, (6, 2))
    expected = sum(
        reference.gaussian_capacity(m[:, None], v[:, None, None], points=2**14)
        for m, v in zip(means, variances, strict=True)
    )
    mixing = rng.normal(size=(6, 6))
    covariances = [mixing * v @ mixing.T for v in itertools.product(*variances)]
    result = capacity(np.array(list(itertools.product(*means))) @ mixing.T, covariances)
    assert abs(result.value - expected) <= result.error <= 5e-3


def test_many_dimensions():
    means = np.zeros((2, 200))
    means[:, 7] = -1, 1
    result = capacity(means, 0.978694**2 * np.eye(200))
    assert abs(result.value - math.log(2) / 2) <= result.error <= 5e-3


@pytest.mark.parametrize(
    ("means", "expected"),
    [([[3, 4]], 0), ([[3, 4]] * 5, 0), ([[0, 0], [1e9, 0], [0, 1e9], [0, 1e9]], math.log(3))],
)
def test_degenerate_layouts(means, expected):
    result = capacity(means, np.eye(2))
    assert abs(result.value - expected) <= result.error
    assert result.distribution.shape == (len(means),)
    assert result.distribution.sum() == pytest.approx(1)


def test_traced_calls_are_right_at_any_spread():
    batch = np.stack([cloud(1, 8, 2, spread) for spread in (0.01, 2, 30, 3000)])
    batch[2:, 1] = batch[2:, 0] + 1.5
    results = jax.jit(jax.vmap(lambda means: capacity(means, np.eye(2))))(batch)
    expected = [
        reference.gaussian_capacity(means, np.tile(np.eye(2), (8, 1, 1))) for means in batch
    ]
    assert results.converged.all()
    assert (abs(results.value - np.array(expected)) <= results.error).all()


def test_traced_covariances_and_their_faults():
    means, covariances = cloud(2, 5, 3), np.eye(3) * np.arange(1.0, 6)[:, None, None]
    lopsided = covariances + np.triu(np.ones(3), 1)
    results = jax.jit(jax.vmap(lambda c: capacity(means, c)))(
        np.stack([covariances, -covariances, lopsided])
    )
    assert (
        abs(results.value[0] - reference.gaussian_capacity(means, covariances)) <= results.error[0]
    )
    assert results.status.tolist() == [0, jem.Status.INVALID_INPUT, jem.Status.INVALID_INPUT]
    assert np.isnan(results.value[1:]).all()


def test_rounding_far_from_the_origin_is_reported_under_jit():
    means = 1e6 + 0.1 * PAIR[0]
    result = jax.jit(lambda m: capacity(m, 0.01 * PAIR[1]))(means)
    assert result.status == jem.Status.PRECISION_LIMIT
    assert abs(result.value - math.log(2) / 2) <= result.error


def test_a_plan_that_is_too_small_says_so():
    with pytest.warns(jem.AccuracyWarning, match="plan"):
        result = capacity(cloud(0, 6, 2, 30), np.eye(2), plan=jem.Plan(lattice=(16, 8)))
    assert result.status == jem.Status.PLAN_TOO_SMALL


@pytest.mark.parametrize("dims", [2, 3, 6])
def test_scattered_clusters_need_only_their_neighbours(dims, monkeypatch):
    means = (cloud(1, 30, dims, 300)[:, None] + cloud(2, 90, dims, 1.5).reshape(30, 3, -1)).reshape(
        90, -1
    )
    used, entries = [], GaussianChannel.entries
    monkeypatch.setattr(GaussianChannel, "entries", lambda *xs: used.append(xs[2]) or entries(*xs))
    result = capacity(means, np.eye(dims))
    parts = [
        reference.gaussian_capacity(x, np.eye(dims), points=2**15) for x in np.split(means, 30)
    ]
    assert used[-1].neighbours == 8
    assert abs(result.value - np.logaddexp.reduce(parts)) <= result.error


@pytest.mark.filterwarnings("ignore::jempower.AccuracyWarning")
@pytest.mark.parametrize("spread", [1, 5, 8, 12])
def test_too_few_neighbours_are_never_silently_wrong(spread):
    means = cloud(3, 32, 2, spread)
    result = capacity(means, np.eye(2), plan=jem.Plan(points=8192, neighbours=6))
    miss = abs(result.value - reference.gaussian_capacity(means, np.eye(2)))
    assert miss <= result.error or (np.isnan(miss) and result.status == jem.Status.PLAN_TOO_SMALL)
    assert np.isnan(miss) == (spread == 1) or spread in (5, 8)


def test_gradient_matches_finite_differences():
    means, move = cloud(4, 5, 2), cloud(5, 5, 2, 1.0)
    slopes = jax.grad(lambda m: capacity(m, np.eye(2)).value)(jnp.asarray(means))
    ends = [reference.gaussian_capacity(means + h * move, np.eye(2)) for h in (1e-2, -1e-2)]
    assert (slopes * move).sum() == pytest.approx((ends[0] - ends[1]) / 2e-2, abs=5e-3)


def test_monte_carlo_is_the_published_algorithm():
    means, key = cloud(6, 4, 2, 1.0), jax.random.key(0)
    result = capacity(means, np.eye(2), method="monte_carlo", key=key, samples=50)
    # The same draws, through the published loop. The means lie along their principal axes.
    means = np.array([[-2.0, 0], [0, 0], [0.5, 0], [3, 0]])
    same = capacity(means, np.eye(2), method="monte_carlo", key=key, samples=50)
    samples = means.repeat(50, 0) + np.asarray(jax.random.normal(key, (2, 200))).T
    densities = np.exp(-0.5 * ((samples - means[:, None]) ** 2).sum(2)).reshape(4, 4, 50)
    p, value = np.full(4, 0.25), -np.inf
    for _ in range(150):
        d = np.log(densities.diagonal().T / np.tensordot(p, densities, 1)).mean(1)
        value, before = p @ d, value
        if abs(value - before) < 1e-5:
            break
        p = p * np.exp(d) / (p @ np.exp(d))
    assert same.value == pytest.approx(value, abs=3e-5)
    assert (
        abs(result.value - reference.gaussian_capacity(cloud(6, 4, 2, 1.0), np.eye(2)))
        <= result.error
    )


@pytest.mark.parametrize(
    ("means", "covariances", "options", "message"),
    [
        ([0, 1], [[1]], {}, r"means\[:, None\]"),
        ([[0, 1]], [[1]], {}, r"shape \(1, 2, 2\)"),
        ([[0], [np.nan]], [[1]], {}, r"means\[1, 0\] is nan"),
        ([[0], [1]], [[[1]], [[0]]], {}, r"covariances\[1\] is not positive definite"),
        ([[0], [1]], [[-1]], {}, "not positive definite"),
        ([[0, 0]], [[1, 0.5], [0, 1]], {}, "not symmetric"),
        (*PAIR, {"method": "monte_carlo"}, "needs a key"),
        (*PAIR, {"method": "exact"}, "method must be"),
        (*PAIR, {"plan": jem.Plan(lattice=(8, 8))}, "1 sizes"),
        (*PAIR, {"plan": jem.Plan(points=2**30)}, "limit"),
        (*PAIR, {"plan": jem.Plan(points=1024, neighbours=9)}, "neighbours must be at most 8"),
        (cloud(0, 6000, 5, 50), np.eye(5), {}, "too many to compare in memory"),
    ],
)
def test_bad_input(means, covariances, options, message):
    with pytest.raises(ValueError, match=message):
        capacity(means, covariances, **options)


@pytest.mark.parametrize("dims", [3, 6, 8])
def test_repelled_points_have_no_bias_and_beat_sobol_points(dims, monkeypatch):
    """On E max(u.z - 1, 0), a ramp like those that divergences are made of."""
    exact = math.exp(-0.5) / math.sqrt(2 * math.pi) - math.erfc(0.5**0.5) / 2

    def misses():
        z, masses = point_sets.normal_sets.__wrapped__(400, 128, dims)
        return (np.maximum(z.sum(1) / dims**0.5 - 1, 0) * masses).sum(1) - exact

    repelled = misses()
    monkeypatch.setattr(point_sets, "MOST_REPELLED", 0)
    assert abs(repelled.mean()) < 0.2 * repelled.std()
    assert repelled.std() < 0.8 * misses().std()


def test_quick_logs_and_exponentials_are_within_a_few_roundings():
    x = np.float32(np.random.default_rng(0).uniform(-70, 70, 10**5) * np.linspace(0, 1, 10**5) ** 4)
    wide, allowed = x.astype(float), np.finfo("f").eps * (4 + abs(x))
    y = np.exp(x)
    assert (abs(arithmetic.quick_exp(x) / np.exp(wide) - 1) < allowed).all()
    assert (abs(arithmetic.quick_log(y) - np.log(y.astype(float))) < allowed).all()
    assert arithmetic.quick_exp(jnp.float32(-1e30)) < 1e-37
    assert arithmetic.quick_log(jnp.float32(0)) == pytest.approx(arithmetic.safe_log(jnp.zeros(())))
    slope = jax.grad(lambda x: arithmetic.quick_log(1 + arithmetic.quick_exp(x)))(jnp.float32(0.3))
    assert slope == pytest.approx(1 / (1 + math.exp(-0.3)), rel=1e-5)
