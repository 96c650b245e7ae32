"""The folder in which the command keeps compiled kernels from one run to the next."""

import contextlib
import os
import re
from pathlib import Path

MOST_BYTES = 2**29


def use() -> None:
    import jax

    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with contextlib.suppress(OSError, RuntimeError):  # The cache only saves time.
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jempower")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds code that will be run.
            jax.config.update("jax_compilation_cache_dir", str(folder))
            trim(folder)


def trim(folder: Path) -> None:
    """Delete the entries that were read longest ago, down to `MOST_BYTES`."""
    entries, size = [(file.stat(), file) for file in folder.glob("*-cache")], 0
    for status, file in sorted(entries, key=lambda x: -max(x[0].st_atime, x[0].st_mtime)):
        if (size := size + status.st_size) > MOST_BYTES:
            file.unlink(missing_ok=True)


def repair(warning: str) -> bool:
    """If this warns of a torn entry, delete that kernel's entries, since JAX would never do so."""
    import jax

    found = re.match(r"Error reading persistent compilation cache entry for '([\w<>]+)'", warning)
    folder = getattr(jax.config, "jax_compilation_cache_dir", None)
    if found and folder:
        with contextlib.suppress(OSError):
            for file in Path(folder).glob(f"{found[1]}-*-cache"):
                file.unlink()
    return bool(found)
