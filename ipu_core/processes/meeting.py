"""Where the processes of a launch find each other."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import socket
import stat
import struct
import tempfile
from pathlib import Path
from typing import Iterable

from .launch import RANK_VARIABLES, TO_WORK_ALONE, Launch, LaunchError

LOOPBACK = "127.0.0.1"
SECONDS_TO_MEET = 300
FILE_VARIABLE = "IPU_CORE_MEETING_FILE"  # Set for the processes that we start ourselves.
_TORCHS_PORT = 29500
_SIOCGIFADDR = 0x8915
_JOB_VARIABLES = ("HOROVOD_GLOO_RENDEZVOUS_PORT", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")


def first_host(launch: Launch) -> tuple[str, int] | None:
    """Process 0's host and a port there, if the environment names them."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if port and not (port.isdecimal() and 0 < int(port) < 2**16):
        raise LaunchError(f"The environment's MASTER_PORT must be a port's number, but is {port!r}.")
    nodes = re.match(r"(?:[^,\[]|\[[^\]]*\])+", os.environ.get("SLURM_STEP_NODELIST", ""))
    if not host and nodes and launch.launcher == "srun" and not launch.on_one_host:
        host = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes[0])  # Of "node[07-09,12]", node07.
        port = port or str(20000 + int(_digest(os.environ.get(name) for name in _JOB_VARIABLES[2:]), 16) % 9000)
    return (host, int(port or _TORCHS_PORT)) if host else None


def shared_file(launch: Launch) -> Path:
    """For processes on one host: a path that is this launch's alone, in a folder that is this user's alone."""
    if os.environ.get(FILE_VARIABLE):
        return Path(os.environ[FILE_VARIABLE])
    if launch.launcher == "torchrun":  # Its variables were set by hand, so the processes may have no parent in common.
        raise LaunchError(
            f"The environment has RANK and WORLD_SIZE={launch.size}, but no MASTER_ADDR, the host of process 0. "
            f"Set that, or use torchrun. {TO_WORK_ALONE}"
        )
    if not launch.on_one_host:
        raise LaunchError(
            f"{launch.launcher} started {launch.size} processes that may be on several hosts. Give them all "
            "MASTER_ADDR, the host of process 0, and MASTER_PORT, a free port there. Or use distributed=horovod. "
            f"{TO_WORK_ALONE}"
        )
    folder = Path(tempfile.gettempdir(), f"ipu-core-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise LaunchError(f"The processes would meet in {folder}, but others can write there. Set another TMPDIR.")
    job = [os.environ.get(name) for name in _JOB_VARIABLES]
    # horovodrun puts a process of its own above each of ours, but its port tells its launches apart.
    return folder / _digest([*job, None if job[0] else _launcher_process()])


def own_address(launch: Launch) -> str | None:
    """The address at which the others can reach this process. None leaves it to this host's name."""
    host = first_host(launch)
    if launch.on_one_host or (host and host[0] in ("localhost", LOOPBACK)):
        return LOOPBACK
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        if host:
            probe.connect(host)  # This only looks up the route.
            address = probe.getsockname()[0]
            return None if address.startswith("127.") else address
    return None


def interface_with(address: str | None) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def _launcher_process() -> tuple[int, str]:
    """The id and start time of the nearest ancestor with another rank or none. A wrapper script has this one's."""
    ranks = {os.fsencode(f"{name}={os.environ[name]}") for name in RANK_VARIABLES if name in os.environ}
    process, started = os.getppid(), ""
    with contextlib.suppress(OSError):
        while True:
            fields = Path(f"/proc/{process}/stat").read_text(errors="replace").rpartition(")")[2].split()
            started = fields[19]
            if not ranks <= set(Path(f"/proc/{process}/environ").read_bytes().split(b"\0")):
                break
            process = int(fields[1])
    return process, started


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]
