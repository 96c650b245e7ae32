"""Counts from XLA's code for an NVIDIA H100, on a machine that has no GPU.

It needs `ptxas` on the PATH, and the CUDA plugin at jax's own version:

    pip install --no-deps jax-cuda13-pjrt==X jax-cuda13-plugin==X nvidia-cuda-nvcc nvidia-nvvm

Nothing runs on a GPU and nothing is autotuned. Import this before jax.
"""

import math
import os
import re
from typing import NamedTuple

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"

import jax
from jax.experimental import topologies

MEMORY = 84_942_979_072
CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
NO_KERNEL = ["parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"]
INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z\-]+)\((.*)")


def for_h100(jitted, leaves):
    """The compiled program of a jitted function."""
    fields = " ".join(f"{key}: {value}" for key, value in CARD.items())
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA"'
    card = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    place = jax.sharding.SingleDeviceSharding(card.devices[0])
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place) for x in map(jax.typeof, leaves)
    ]
    return jitted.lower(*shapes).compile()


class Counts(NamedTuple):
    kernels: float
    traffic: float  # bytes read and written
    waits: float  # trips of loops, and branches, at which the host must read from the device


def _size(shapes):
    total = 0
    for kind, dims in re.findall(r"(\w+)\[([\d,]*)\]", shapes):
        bits = int(re.sub(r"\D", "", kind) or 8)
        total += bits // 8 * math.prod(map(int, re.findall(r"\d+", dims)))
    return total


def count(compiled, trips):
    """Of one run. `trips(line)` tells how often a while loop runs, where XLA does not know.

    Every operand counts whole, but for arrays that are only sliced or updated in place.
    """
    blocks, name = {}, None
    for line in compiled.as_text().splitlines():
        if header := re.match(r"(ENTRY )?(%\S+) \(.*\{$", line):
            name = "entry" if header[1] else header[2]
            blocks[name] = []
        elif name and (found := INSTRUCTION.match(line)):
            blocks[name].append(found.groups())

    def moved(shape, operation, rest, sizes):
        operands = re.findall(r"%[\w.\-]+", rest.partition(")")[0])
        inside = blocks.get((re.findall(r"calls=(%[\w.\-]+)", rest) or [""])[0], [])
        read, written = [sizes.get(x, 0) for x in operands], _size(shape)
        own = {result: _size(shape) for result, shape, *_ in inside} | sizes
        for _, part, kind, more in [*inside, ("", shape, operation, rest)]:
            whole, piece, *_ = [own.get(x, 0) for x in re.findall(r"%[\w.\-]+", more)] + [0, 0]
            if kind in ("dynamic-slice", "gather") and whole in read and whole > _size(part):
                read[read.index(whole)] = _size(part)
            elif kind == "dynamic-update-slice" and whole in read and written >= whole:
                read[read.index(whole)], written = 0, written - whole + piece
        return sum(read) + written

    def walk(name):
        sizes, total = {}, [0, 0, 0]
        for result, shape, operation, rest in blocks[name]:
            sizes[result], parts = _size(shape), []
            called = [x for x in re.findall(r"%[\w.\-]+", rest.partition(")")[2]) if x in blocks]
            if operation == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
                times = int(known[1]) if known else trips(rest)
                parts = [[times * x for x in walk(block)] for block in called[-1 if known else 0 :]]
                parts.append([0, 0, 0 if known else times + 1])
            elif operation in ("conditional", "call"):
                parts = [max(map(walk, called)), [0, 0, operation == "conditional"]]
            elif operation not in NO_KERNEL:
                parts = [[1, moved(shape, operation, rest, sizes), 0]]
            total = [sum(column) for column in zip(total, *parts, strict=True)]
        return total

    return Counts(*walk("entry"))
