"""How often an independent float64 answer lies within `.error`, on seeded random problems.

python benchmarks/accuracy.py [first seed] [problems in each band of dimensions]
"""

import sys
import warnings

import numpy as np
from common import machine, problems, reference

import jempower as jem

BANDS = range(1, 3), range(3, 6), range(6, 13)


def problem(seed, dims):
    """Means, covariances and the capacity. Past two dimensions, a third are products of axes."""
    rng = np.random.default_rng(seed)
    if dims > 2 and rng.random() < 1 / 3:
        gains = rng.uniform(0.2, 2, dims if rng.random() < 0.5 else None)
        means, exact = problems.product_channel(dims, gains)
        return means, np.eye(dims), exact
    means, covariances = problems.random_mixture(seed, most_rows=96, dims=dims)
    return means, covariances, reference.gaussian_capacity(means, covariances, points=2**18)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:] or (50_000, 200))
    warnings.simplefilter("ignore", jem.AccuracyWarning)
    print(machine())
    for band in BANDS:
        table = []
        for seed in range(first, first + count):
            means, covariances, exact = problem(seed, band[seed % len(band)])
            result = jem.gaussian_mixture_capacity(means, covariances)
            miss = abs(result.value - exact)
            table.append((miss <= result.error, result.converged, miss))
            if not (table[-1][0] and result.converged):
                print(
                    f"seed {seed}, shape {means.shape}: {result} is off by {miss:.2g}", flush=True
                )
        covered, converged, misses = map(np.array, zip(*table, strict=True))
        print(
            f"{band[0]} to {band[-1]} dimensions: {covered.sum()} of {count} within .error, "
            f"{converged.sum()} converged, worst error {misses.max():.2g}",
            flush=True,
        )
