"""Joining the processes that SLURM, MPI or the user started. It must come before any JAX work."""

import os
import re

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
    try:
        # Unless it is told where, the coordinator listens on every interface.
        jax.distributed.initialize(
            coordinator, processes, process_id, coordinator_bind_address=coordinator
        )
    except ValueError as error:
        if coordinator:
            raise
        raise ValueError(
            f"this is one of {processes} processes: give --coordinator HOST:PORT, the address of "
            "the first, or --processes 1 to run each on its own"
        ) from error


def _port(address: str) -> int:
    return int(address.rpartition(":")[2])
