"""Joining the processes that SLURM, MPI or the user started. It must come before any JAX work."""

import contextlib
import os
import re
import socket
from pathlib import Path
from typing import Any

# Each launcher's variables for the number of processes, and for which one this is. SLURM_NTASKS
# would not do: a batch script has it too, where it runs alone.
LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Do nothing if this process is on its own."""
    size = next((name for name in LAUNCHERS if name in os.environ), None)
    if size and processes is None:
        processes = int(os.environ[size])
    if size and process_id is None:
        process_id = int(os.environ[LAUNCHERS[size]])
    if processes == 1 or (coordinator, processes, process_id) == (None, None, None):
        return
    if processes is None or process_id is None:
        raise ValueError("several processes need --coordinator, --processes and --process-id")
    if not 0 <= process_id < processes:
        raise ValueError(f"--process-id must be from 0 to {processes - 1}, got {process_id}")
    if coordinator and not (re.fullmatch(r".+:\d+", coordinator) and _port(coordinator) < 2**16):
        raise ValueError(f"--coordinator expected HOST:PORT, got {coordinator!r}")
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    detection: dict[str, Any] = {"cluster_detection_method": "deactivate"} if coordinator else {}
    try:
        jax.distributed.initialize(
            coordinator, processes, process_id, **detection, **_binding(coordinator, process_id)
        )
    except (ValueError, ImportError) as error:  # Open MPI 5 is detected only through mpi4py.
        if coordinator:
            raise
        raise ValueError(
            f"this is one of {processes} processes: give --coordinator HOST:PORT, the address of "
            "the first, or --processes 1 to run each on its own"
        ) from error
    _share_gpus(processes, process_id)


def _port(address: str) -> int:
    return int(address.rpartition(":")[2])


def _binding(coordinator: str | None, process_id: int) -> dict[str, Any]:
    """Where the first process listens. Unless it is told, that is on every interface."""
    if not coordinator or process_id:
        return {}
    host = coordinator.rpartition(":")[0].strip("[]")
    # Debian gives a machine's own name the address 127.0.1.1, which no other machine can reach.
    if host.lower() != "localhost" and not re.fullmatch(r"[\d.]+|.*:.*", host):
        with contextlib.suppress(OSError):
            if socket.gethostbyname(host).startswith("127."):
                return {}
    return {"coordinator_bind_address": coordinator}


def _gpu_count() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([name for name in visible.split(",") if name.strip() not in ("", "-1")])
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def _share_gpus(processes: int, process_id: int) -> None:
    """Deal out the GPUs among the processes that see the same ones, whatever started them."""
    import jax
    from jax._src.distributed import global_state  # JAX's own exchanges would open the GPUs first.

    client: Any = global_state.client
    place = f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')}"
    client.key_value_set(f"jempower/place/{process_id}", place)
    if (count := _gpu_count()) and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        places = [
            client.blocking_key_value_get(f"jempower/place/{k}", 300_000) for k in range(processes)
        ]
        rank, size = places[:process_id].count(place), places.count(place)
        own = range(count)[rank % count :: size]
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
        if size > count:  # Each would otherwise claim three quarters of its GPU's memory.
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
