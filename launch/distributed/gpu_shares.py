"""Divides the GPUs among the ranks of a job that another starter began.

A rank cannot tell alone which are its own: a scheduler may show it all of the node's GPUs, or only its share,
and numbers either from 0. So each reports the UUIDs that it sees, and rank 0 divides them.
"""

import collections
import logging
from collections.abc import Sequence

from shunter.launch.distributed.rendezvous import name_all
from shunter.launch.errors import UsageError

_WAY_OUT = "or choose each rank's own with JAX_LOCAL_DEVICE_IDS."


def divide(seen: Sequence[Sequence[str] | None], *, allocated: bool) -> list[list[int] | None]:
    """Returns each rank's GPUs, as indices into those that it sees.

    Args:
        seen: For each rank, the UUIDs of its visible GPUs, or None if it has made its own choice.
        allocated: A scheduler gave these GPUs to the job, so all must work. Otherwise ranks that see the same
            GPUs take one each, and leave the rest to whoever else uses the machine.
    """
    listed = {rank: uuids for rank, uuids in enumerate(seen) if uuids is not None}
    shares: list[list[int] | None] = [None] * len(seen)
    if not any(listed.values()):
        return shares
    groups = collections.defaultdict(list)
    for rank, uuids in listed.items():
        groups[frozenset(uuids)].append(rank)

    owners: dict[str, int] = {}
    for ranks in groups.values():
        uuids = listed[ranks[0]]
        each = _gpus_for_each(ranks, len(uuids), allocated)
        for place, rank in enumerate(ranks):
            own = uuids[place * each : (place + 1) * each]
            shares[rank] = sorted(map(listed[rank].index, own))
            for uuid in own:
                if owners.setdefault(uuid, rank) != rank:
                    raise UsageError(
                        f"Ranks {owners[uuid]} and {rank} would both use {uuid}. Show the ranks of a node "
                        f"either the same GPUs or none in common, {_WAY_OUT}"
                    )
    return shares


def _gpus_for_each(ranks: Sequence[int], count: int, allocated: bool) -> int:
    who = name_all("Rank", ranks)
    if not count:
        raise UsageError(
            f"{who} cannot see a GPU, and the other ranks can. Start no more ranks than there are GPUs, and "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES there."
        )
    found = f"A node has {len(ranks)} ranks but {count} visible GPU{'s' * (count > 1)} ({who.lower()})."
    if count < len(ranks):
        raise UsageError(f"{found} Start at most {count}, give the job more GPUs, or set JAX_PLATFORMS=cpu.")
    if allocated and count % len(ranks):
        raise UsageError(
            f"{found} That would leave {count % len(ranks)} idle. Start a number of ranks that divides "
            f"{count}, {_WAY_OUT}"
        )
    if allocated or len(ranks) == 1:
        return count // len(ranks)
    if count > len(ranks):
        logging.getLogger("shunter").warning(
            "%s Each takes one, which leaves %d idle.", found, count - len(ranks)
        )
    return 1
