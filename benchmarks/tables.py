"""Discrete worlds and channels beside `dit`, in one run.

    python benchmarks/tables.py

`dit` gets only the distinct channels, with their distinct rows and reachable columns, and one
process for each core, while jempower's time includes building the channels.
Errors are against float64 Newton answers.
"""

import multiprocessing
import statistics

import numpy as np
from dit.algorithms.channelcapacity import channel_capacity


def dit_capacity(channel, rtol=None):
    with np.errstate(all="ignore"):
        return channel_capacity(channel, rtol=rtol, atol=rtol and 0)[0] * np.log(2)


def warm(function, repeats=7):
    return statistics.median(timed(function)[1] for _ in range(repeats))


def taxi():
    model = jem.systems.taxi()
    result, cold = timed(lambda: jem.empowerment_map(model, horizon=3))
    dense = model.to_dense()
    channels = [reference.sequence_channel(dense, state, 3) for state in range(500)]
    channels = [channel[:, channel.any(0)] for channel in channels]
    truth = np.array([reference.capacity(channel)[0] for channel in channels])
    keys = [(x.shape, np.unique(x.round(12), axis=0).tobytes()) for x in channels]
    distinct = {key: np.unique(x.round(12), axis=0) for key, x in zip(keys, channels, strict=True)}
    with multiprocessing.get_context("spawn").Pool(thread_count()) as pool:
        pool.map(dit_capacity, channels[:32], chunksize=1)
        values, slow = timed(lambda: pool.map(dit_capacity, distinct.values(), chunksize=1))
    values = np.array([values[list(distinct).index(key)] for key in keys])
    fast = warm(lambda: jem.empowerment_map(model, horizon=3))
    print(
        f"taxi: cold {cold:.1f} s, warm {fast:.3f} s, "
        f"worst error {abs(result.value - truth).max():.1e}\n"
        f"  dit on {len(distinct)} channels {slow:.2f} s, "
        f"worst error {abs(values - truth).max():.1e}; ratio {slow / fast:.0f}"
    )


def large_channel():
    channel = np.random.default_rng(0).dirichlet(np.ones(1000), 1000)
    truth = reference.capacity(channel)[0]
    value, slow = timed(lambda: dit_capacity(channel))
    error = abs(value - truth)
    # With tol at dit's error, jempower's own error is smaller still: tol bounds it.
    result, cold = timed(lambda: jem.capacity(channel, tol=error))
    fast = warm(lambda: jem.capacity(channel, tol=error))
    print(
        f"1,000 x 1,000: cold {cold:.1f} s, warm {fast:.3f} s, "
        f"error {abs(float(result.value) - truth):.1e}\n"
        f"  dit {slow:.1f} s, error {error:.1e}; ratio {slow / fast:.0f}"
    )


if __name__ == "__main__":
    # Imported here, so that dit's processes do not load JAX.
    from common import machine, reference, thread_count, timed

    import jempower as jem

    print(machine())
    taxi()
    large_channel()
