"""What a launcher was asked to run, and the environment that each of its ranks gets."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shunter.launch.distributed.gpus import Gpu, allowed_cores
from shunter.launch.distributed.protocol import Address

# Each is set only where the user has not set it.
_DEFAULTS = {"PYTHONUNBUFFERED": "1"}
_GPU_DEFAULTS = {"NCCL_DEBUG": "WARN"}
_GPU_XLA_FLAGS = {"xla_gpu_enable_latency_hiding_scheduler": "true"}
_ONE_NODE_DEFAULTS = {"NCCL_SOCKET_IFNAME": "lo"}
_SHARED_GPU_DEFAULTS = {"NCCL_IB_DISABLE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@dataclass(frozen=True)
class Job:
    command: Sequence[str]  # A script or module, then its arguments.
    is_module: bool
    ranks_per_node: int
    nodes: int
    node: int
    coordinator: Address | None
    gpus: Sequence[Gpu]  # One for each of this node's ranks, or none at all.
    restarts: int
    stall_seconds: float | None
    grace_seconds: float
    logs: Path
    launch_name: str  # The same in every attempt.

    def rank(self, local_rank: int) -> int:
        return self.node * self.ranks_per_node + local_rank


@dataclass(frozen=True)
class Attempt:
    """One start of the job. Node 0 chooses these for all."""

    number: int
    name: str
    meeting: Address  # Where the ranks hold their rendezvous.


def rank_environment(job: Job, attempt: Attempt, local_rank: int, user: Mapping[str, str]) -> dict[str, str]:
    cores = len(allowed_cores()) or os.cpu_count() or 1
    defaults = {**_DEFAULTS, "OMP_NUM_THREADS": str(max(1, cores // job.ranks_per_node))}
    assigned = {
        "SHUNTER_RANK": str(job.rank(local_rank)),
        "SHUNTER_RANKS": str(job.nodes * job.ranks_per_node),
        "SHUNTER_LOCAL_RANK": str(local_rank),
        "SHUNTER_LOCAL_RANKS": str(job.ranks_per_node),
        "SHUNTER_COORDINATOR": str(attempt.meeting),
        "SHUNTER_JOB": attempt.name,
        "SHUNTER_RESTART": str(attempt.number),
    }
    if job.restarts:
        assigned["SHUNTER_LAUNCH"] = job.launch_name
    if job.gpus:
        defaults |= _GPU_DEFAULTS | (_ONE_NODE_DEFAULTS if job.nodes == 1 else {})
        assigned["CUDA_VISIBLE_DEVICES"] = job.gpus[local_rank].name
        assigned["JAX_LOCAL_DEVICE_IDS"] = "0"
        assigned["XLA_FLAGS"] = _with_default_flags(user.get("XLA_FLAGS", ""))
        if "CUDA_VISIBLE_DEVICES" not in user:
            # The numbers came from nvidia-smi, which counts in this order.
            defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if len(set(job.gpus)) < len(job.gpus):
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        defaults |= _SHARED_GPU_DEFAULTS
        assigned["NCCL_HOSTID"] = f"{attempt.name}-{job.rank(local_rank)}"
    return {**defaults, **user, **assigned}


def _with_default_flags(flags: str) -> str:
    if flags.strip() and not flags.lstrip().startswith("--"):
        return flags  # XLA reads this as the name of a file of flags.
    ours = [f"--{name}={value}" for name, value in _GPU_XLA_FLAGS.items() if name not in flags]
    return " ".join([*ours, flags]).strip()
