"""How often an independent float64 answer lies within `.error`, on seeded random problems.

python benchmarks/accuracy.py [first seed] [count]
"""

import sys

import numpy as np
from common import machine, problems, reference

import jempower as jem

if __name__ == "__main__":
    first, count = map(int, sys.argv[1:] or (10_000, 360))
    print(machine())
    table = []
    for seed in range(first, first + count):
        means, covariances = problems.random_mixture(seed, most_rows=96)
        result = jem.gaussian_mixture_capacity(means, covariances)
        miss = abs(result.value - reference.gaussian_capacity(means, covariances, points=2**18))
        table.append((means.shape[1], miss <= result.error, result.converged, miss))
        if miss > result.error:
            print(f"seed {seed}, shape {means.shape}: {result} is off by {miss:.2g}", flush=True)
    dims, covered, converged, misses = map(np.array, zip(*table, strict=True))
    for d in np.unique(dims):
        here = dims == d
        print(
            f"{d} dimensions: {covered[here].sum()} of {here.sum()} within .error, "
            f"{converged[here].sum()} converged, worst error {misses[here].max():.2g}"
        )
