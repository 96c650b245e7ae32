"""One small map of each kind of model. As a program, it makes them on several devices or processes.

python many_maps.py FOLDER DEVICES [PROCESSES PROCESS_ID PORT]
"""

import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jempower as jem


def drift(state, action, gain):
    return state + gain * action * (2 + jnp.sin(state))


def drifter(**changes):
    model = jem.Simulator(
        drift, [-1.0, 0.0, 1.0], params=0.5, sensor_std=1.0, periods=(8 * math.pi,), names=("x",)
    )
    return model.replace(**changes)


def make(folder, store):
    """The sizes divide among neither the devices nor the processes."""
    line, states = jem.Grid(x=(-3, 3, 1301)), np.linspace(-1, 1, 7)[:, None]
    learned = jem.gp.load(folder / "model.nc")
    return {
        "simulator": jem.empowerment_map(drifter(), line, 1, distributions=True),
        "stored": jem.empowerment_map(drifter(), line, 1, out=folder / store),
        "one state": jem.empowerment_map(drifter(), states[:1], 1),
        "swept": jem.empowerment_map(drifter(), states, 1, sweep={"params": [0.4, 0.5]}),
        "continuous": jem.empowerment_map(drifter(), line, 3, power=1),
        "learned": jem.empowerment_map(learned, states, 1),
        "table": jem.empowerment_map(jem.systems.grid_world("...#.\n.....", slip=0.2), horizon=1),
    }


if __name__ == "__main__":
    folder, (devices, *cluster) = Path(sys.argv[1]), map(int, sys.argv[2:])
    jax.config.update("jax_num_cpu_devices", devices)
    if cluster:
        address = f"127.0.0.1:{cluster[2]}"
        jax.distributed.initialize(address, *cluster[:2], coordinator_bind_address=address)
    for name, result in make(folder, "run.zarr").items():
        result.save(folder / f"{name} {jax.process_index()}.nc")
