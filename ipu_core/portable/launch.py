"""Whether a launcher started this process as one of several."""

from __future__ import annotations

import os

# Where poprun, Open MPI, MPICH, horovodrun, torchrun and srun put the number of processes.
_COUNTS = (
    "POPDIST_NUM_INSTANCES",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "HOROVOD_SIZE",
    "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)


def require_one_process(what: str) -> None:
    """Each of several processes would otherwise take itself for the only one, and repeat the others' work."""
    signs = [f"{name}={os.environ[name]}" for name in _COUNTS if os.environ.get(name, "1") not in ("", "0", "1")]
    total, local = (os.environ.get(f"POPDIST_NUM_{kind}_REPLICAS") for kind in ("TOTAL", "LOCAL"))
    if total and local and total != local:
        signs.append(f"{local} of {total} replicas")
    if signs:
        raise RuntimeError(
            f"ipu-core's {what} works in one process, but this is one of several ({signs[0]}). "
            "Start the script once, and use Options.replicationFactor() for replicas."
        )
