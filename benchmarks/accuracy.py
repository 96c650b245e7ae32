"""How often an independent float64 answer lies within `.error`, on seeded random problems.

python benchmarks/accuracy.py [problems of each kind] [first seed] [kind ...]
"""

import functools
import sys
import warnings

import jax
import numpy as np
from common import machine, problems, reference

import jempower as jem


def gaussians(band, seed):
    """Past two dimensions, a third are products of axes."""
    rng, dims = np.random.default_rng(seed), band[seed % len(band)]
    if dims > 2 and rng.random() < 1 / 3:
        gains = rng.uniform(0.2, 2, dims if rng.random() < 0.5 else None)
        means, exact = problems.product_channel(dims, gains)
        return jem.gaussian_mixture_capacity(means, np.eye(dims)), exact
    means, covariances = problems.random_mixture(seed, most_rows=96, dims=dims)
    exact = reference.gaussian_capacity(means, covariances, points=2**18)
    return jem.gaussian_mixture_capacity(means, covariances), exact


def environments(seed, call=jem.empowerment):
    model, horizon, exact = problems.table_as_environment(seed)
    return call(model, 0, horizon, key=seed), exact


def noisy_lines(seed):
    *arguments, exact = problems.noisy_line(seed)
    return jem.empowerment(*arguments, key=seed), exact


KINDS = {
    "1-2": functools.partial(gaussians, range(1, 3)),
    "3-5": functools.partial(gaussians, range(3, 6)),
    "6-12": functools.partial(gaussians, range(6, 13)),
    "environments": environments,
    "traced": functools.partial(environments, call=jax.jit(jem.empowerment, static_argnums=2)),
    "noisy": noisy_lines,
}

if __name__ == "__main__":
    count, first = map(int, [*sys.argv[1:3], *(200, 50_000)[len(sys.argv[1:3]) :]])
    warnings.simplefilter("ignore", jem.AccuracyWarning)
    print(machine())
    for kind in sys.argv[3:] or KINDS:
        table = []
        for seed in range(first, first + count):
            result, exact = KINDS[kind](seed)
            miss = abs(result.value - exact)
            table.append((miss <= result.error, result.converged, miss))
            if not (table[-1][0] and result.converged):
                print(f"seed {seed}: {result} is off by {miss:.2g}", flush=True)
        covered, converged, misses = map(np.array, zip(*table, strict=True))
        print(
            f"{kind}: {covered.sum()} of {count} within .error, "
            f"{converged.sum()} converged, worst error {misses.max():.2g}",
            flush=True,
        )
