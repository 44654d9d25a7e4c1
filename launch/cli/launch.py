"""`shunter launch`: checks the options, and hands the job to the supervisor."""

import os
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from shunter.launch.distributed import gpus
from shunter.launch.distributed.protocol import Address
from shunter.launch.errors import UsageError
from shunter.launch.launcher.job import Job
from shunter.launch.launcher.output import say
from shunter.launch.launcher.supervisor import supervise

_MOST_RANKS_PER_NODE = 128


def launch(
    command: Annotated[
        list[str], Argument(metavar="SCRIPT ARGS...", help="Everything after SCRIPT reaches it as typed.")
    ],
    ranks: Annotated[
        int | None, Option("-n", "--ranks", help="Ranks on each node. [default: one for each GPU, or 1]")
    ] = None,
    module: Annotated[bool, Option("-m", "--module", help="SCRIPT names a module, as in python -m.")] = False,
    restarts: Annotated[int, Option(help="How many times to start the job again after a failure.")] = 0,
    stall: Annotated[
        float | None, Option(help="End the job if a rank goes this many seconds without shunter.progress().")
    ] = None,
    grace: Annotated[float, Option(help="Seconds that ranks get to save and exit after SIGTERM.")] = 300,
    nodes: Annotated[int, Option(help="How many nodes run this command.")] = 1,
    node_rank: Annotated[int | None, Option(help="This node's number, from 0.")] = None,
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="An address of node 0 that every node reaches.")
    ] = None,
    logs: Annotated[
        Path | None, Option(help="The folder for each rank's output. [default: a new one in runs/logs]")
    ] = None,
    share_gpus: Annotated[
        bool, Option("--share-gpus", help="Let ranks share GPUs, to test a job on fewer than it needs.")
    ] = False,
) -> None:
    """Run a script as the ranks of one job, and supervise them."""
    for name, value, least in (("-n", ranks, 1), ("--nodes", nodes, 1), ("--restarts", restarts, 0)):
        if value is not None and value < least:
            raise UsageError(f"{name} is {value}. Give at least {least}.")
    for name, seconds in (("--stall", stall), ("--grace", grace)):
        if seconds is not None and not seconds > 0:
            raise UsageError(f"{name} is {seconds:g}. Give a positive number of seconds.")
    if nodes > 1 and (node_rank is None or coordinator is None):
        raise UsageError(f"--nodes {nodes} needs --node-rank and --coordinator HOST:PORT on every node.")
    if not 0 <= (node_rank or 0) < nodes:
        raise UsageError(f"--node-rank {node_rank} is not one of --nodes {nodes}. Number the nodes from 0.")
    if not module and not os.path.isfile(command[0]):
        raise UsageError(f"There is no script {command[0]!r}. Give a Python file, or -m and a module.")
    if not module and command[0].endswith((".pyc", ".pyz", ".zip")):
        raise UsageError(
            f"{command[0]!r} is not source code. Put it on PYTHONPATH, and give -m and a module."
        )

    visible = gpus.visible_gpus(os.environ)
    ranks = ranks or len(visible) or 1
    if visible and ranks > len(visible) and not share_gpus:
        raise gpus.too_many_ranks(ranks, visible)
    if ranks > _MOST_RANKS_PER_NODE:
        raise UsageError(f"-n is {ranks}, and a node takes {_MOST_RANKS_PER_NODE} at most. Use --nodes.")
    launch_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    job = Job(
        command=command,
        is_module=module,
        ranks_per_node=ranks,
        nodes=nodes,
        node=node_rank or 0,
        coordinator=Address.parse(coordinator) if coordinator else None,
        gpus=[visible[index % len(visible)] for index in range(ranks)] if visible else [],
        restarts=restarts,
        stall_seconds=stall,
        grace_seconds=grace,
        logs=_made(logs or Path("runs", "logs", launch_name)),
        launch_name=launch_name,
    )
    where = f" on GPU {','.join(gpu.name for gpu in job.gpus)}" if visible else ""
    say(f"Starting {ranks} rank{'s' * (ranks > 1)}{where}, with logs in {job.logs}")
    raise typer.Exit(supervise(job))


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make {folder}: {error.strerror}. Name another folder in --logs.") from None
    return folder
