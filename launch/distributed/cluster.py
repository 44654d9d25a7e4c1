"""Reads this process's place in a job from the variables that its starter left. Contacts nothing."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from shunter.launch.distributed.protocol import LOOPBACK, Address
from shunter.launch.errors import UsageError

# Above the range from which Linux hands out ports, so that no passing connection holds one.
_DERIVED_PORTS = range(61000, 65536)


@dataclass(frozen=True)
class Membership:
    starter: str
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    coordinator: Address
    job: str  # Tells apart two jobs that meet on one port.


def detect(environment: Mapping[str, str]) -> Membership | None:
    """Returns None outside a job. Starters nest, as in `srun torchrun`, so the innermost is tried first."""
    for marker, read in (
        ("SHUNTER_RANK", _from_shunter),
        ("TORCHELASTIC_RUN_ID", _from_torchrun),
        ("OMPI_COMM_WORLD_RANK", _from_open_mpi),
        ("MPI_LOCALRANKID", _from_hydra),
        # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks have a step.
        ("SLURM_STEP_NUM_TASKS", _from_slurm),
    ):
        if marker in environment:
            member = read(environment)
            if not 0 <= member.rank < member.ranks:
                raise UsageError(
                    f"{member.starter} made this rank {member.rank} of {member.ranks}. "
                    "Number the ranks from 0."
                )
            return member
    return None


def _number(environment: Mapping[str, str], name: str, default: int | None = None) -> int:
    if name not in environment and default is not None:
        return default
    try:
        return int(environment[name])
    except (KeyError, ValueError):
        found = repr(environment[name]) if name in environment else "not set"
        raise UsageError(
            f"This process is part of a job, but {name} is {found}. Set it to a number."
        ) from None


def _member(
    environment: Mapping[str, str], starter: str, places: list[int], job: str, first_host: str | None
) -> Membership:
    rank, ranks, local_rank, local_ranks = places
    if named := environment.get("SHUNTER_COORDINATOR") or environment.get("JAX_COORDINATOR_ADDRESS"):
        coordinator = Address.parse(named)
    elif host := (LOOPBACK if local_ranks == ranks else first_host):
        coordinator = Address(host, _DERIVED_PORTS[zlib.crc32(job.encode()) % len(_DERIVED_PORTS)])
    else:
        raise UsageError(
            f"{starter} does not say where rank 0 runs. Give every rank SHUNTER_COORDINATOR=HOST:PORT, "
            "with rank 0's host and a free port."
        )
    return Membership(starter, rank, ranks, local_rank, local_ranks, coordinator, job)


def _from_shunter(environment: Mapping[str, str]) -> Membership:
    places = [
        _number(environment, "SHUNTER_RANK"),
        _number(environment, "SHUNTER_RANKS"),
        _number(environment, "SHUNTER_LOCAL_RANK", 0),
        _number(environment, "SHUNTER_LOCAL_RANKS", 1),
    ]
    return _member(environment, "SHUNTER_RANK", places, environment.get("SHUNTER_JOB", ""), None)


def _from_torchrun(environment: Mapping[str, str]) -> Membership:
    places = [_number(environment, name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    # MASTER_PORT itself is taken, by torchrun's store.
    job = f"{environment['TORCHELASTIC_RUN_ID']}:{environment.get('MASTER_PORT')}"
    return _member(environment, "torchrun", places, job, environment.get("MASTER_ADDR"))


def _from_open_mpi(environment: Mapping[str, str]) -> Membership:
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    places = [_number(environment, f"OMPI_COMM_WORLD_{name}") for name in names]
    # Open MPI 4 gives mpirun's own address, which is where rank 0 runs unless it is told otherwise.
    mpirun = re.search(r"tcp://([^,:]+)", environment.get("OMPI_MCA_orte_hnp_uri", ""))
    return _member(environment, "mpirun", places, environment.get("PMIX_NAMESPACE", ""), mpirun and mpirun[1])


def _from_hydra(environment: Mapping[str, str]) -> Membership:
    names = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    return _member(environment, "mpiexec", [_number(environment, name) for name in names], "", None)


def _from_slurm(environment: Mapping[str, str]) -> Membership:
    places = [
        _number(environment, name) for name in ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    ]
    # "4(x2),3" stands for 4, 4 and 3.
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    tasks_on_node = [int(tasks) for tasks, nodes in counts for _ in range(int(nodes or 1))]
    places.append(tasks_on_node[_number(environment, "SLURM_NODEID")])
    job = f"{environment.get('SLURM_JOB_ID')}.{environment.get('SLURM_STEP_ID')}"
    # The first host of "rack[1-2]node[07,09-12],spare" is rack1node07.
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environment["SLURM_STEP_NODELIST"]).split(",")[0]
    return _member(environment, "srun", places, job, first_host)
