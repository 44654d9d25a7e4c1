"""`shunter.init`: joins the job that this process is a rank of, if there is one."""

import atexit
import math
import os
import sys
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import jax

import shunter
from shunter.launch.distributed import cluster, compile_cache, gpu_shares, gpus, heartbeat, protocol
from shunter.launch.distributed.rendezvous import Rendezvous, join_seconds
from shunter.launch.errors import UsageError
from shunter.runtime import private_api

# Ranks that differ in one of these compile different programs, and hang or go wrong in a collective.
_SHARED_JAX_OPTIONS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
_JOINED = "SHUNTER_JOINED"


def init(*, settings: Mapping[str, Any] | None = None, timeout: float | None = None) -> None:
    """Joins the job that `shunter launch`, `srun`, `mpirun` or `torchrun` started, or this TPU slice.

    Call it before anything that starts a JAX backend. Outside a job it contacts nothing and changes nothing,
    and so does a second call, or one in a rank's child process. In a job, SIGTERM keeps its usual meaning,
    an uncaught exception ends the rank without waiting for the others, and JAX's persistent compile
    cache is turned off unless all ranks share it.

    Args:
        settings: Values that must be the same on every rank, such as a run's options. They are compared as
            JSON, along with the versions of JAX and shunter.
        timeout: Seconds to wait for the other ranks; by default `SHUNTER_JOIN_TIMEOUT`, or 300.

    Raises:
        ValueError: A rank is missing, settings differ, the port is in use, a node's ranks do not fit its
            GPUs, or a backend has started already. The message is one line.
    """
    if jax.distributed.is_initialized():
        compile_cache.require_sharing()
        return
    member = cluster.detect(os.environ)
    if member is not None and member.ranks > 1:
        place = f"{member.rank}@{member.coordinator}"
        taken, _, process = os.environ.get(_JOINED, "").rpartition(" ")
        if taken == place and process != str(os.getpid()):
            return  # A rank's child, such as a loader's worker that imports the script again.
        _require_no_backend()
        os.environ[_JOINED] = f"{place} {os.getpid()}"
        _join(member, settings or {}, timeout or join_seconds())
    elif private_api.on_tpu_machine() and not _wants_cpu():
        _join_tpu_slice(timeout or join_seconds())


def _wants_cpu() -> bool:
    return bool(jax.config.jax_platforms == "cpu")


def _require_no_backend() -> None:
    if private_api.backends_have_started():
        raise UsageError(
            "shunter.init() came after JAX had started a backend, so this rank cannot join its job. Move it "
            "above the first array, nnx.Rngs, jax.random.key or jax.devices(), even one made on import."
        )


def _join(member: cluster.Membership, settings: Mapping[str, Any], seconds: float) -> None:
    heartbeat.report({"joining": True})
    place = (member.rank, member.ranks, member.coordinator, member.job)
    rendezvous = Rendezvous("rank", *place, _described(settings), seconds, report=_visible_gpus())
    if member.rank == 0:
        links, welcome = rendezvous.lead(
            lambda seen: {"gpus": gpu_shares.divide(seen, allocated=member.starter == "srun")}
        )
        own_host = host = links[1].connection.getsockname()[0]
    else:
        link, (welcome, *_) = rendezvous.answer()
        links = {0: link}
        own_host, host = link.connection.getsockname()[0], link.connection.getpeername()[0]
    for link in links.values():
        link.close()

    _prepare_to_fail()
    _bypass_proxy(host)
    service = str(protocol.Address(host, welcome["port"]))
    jax.distributed.initialize(
        service,
        member.ranks,
        member.rank,
        local_device_ids=welcome["gpus"][member.rank],
        cluster_detection_method="deactivate",
        initialization_timeout=max(60, math.ceil(seconds)),
        coordinator_bind_address=service,
    )
    # Left alone, gloo takes the host name's address: a public one on a laptop, or loopback on a Debian node.
    private_api.bind_cpu_collectives(own_host)
    compile_cache.require_sharing()


def _join_tpu_slice(seconds: float) -> None:
    if private_api.backends_have_started() and jax.process_count() == 1:
        return
    _require_no_backend()
    _prepare_to_fail()
    # JAX learns the slice's hosts from GKE's variables, or else from the TPU machine's metadata service.
    jax.distributed.initialize(initialization_timeout=math.ceil(seconds))


def _visible_gpus() -> list[str] | None:
    """Their UUIDs, or None if what this rank runs on has been chosen, as `shunter launch` does."""
    if _wants_cpu() or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    return [gpu.uuid for gpu in gpus.visible_gpus(os.environ)]


def _described(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "jax": jax.__version__,
        "shunter": shunter.__version__,
        **{name: getattr(jax.config, name) for name in _SHARED_JAX_OPTIONS},
        **settings,
    }


def _bypass_proxy(host: str) -> None:
    """gRPC would send the job's own traffic to an HTTP proxy, and hang."""
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [exempt, host]))  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)


def _prepare_to_fail() -> None:
    # JAX's preemption service swallows SIGTERM, whether or not anything asks it about preemption.
    if "JAX_ENABLE_PREEMPTION_SERVICE" not in os.environ:
        jax.config.update("jax_enable_preemption_service", False)
    show = sys.excepthook

    def show_and_leave(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        show(kind, error, trace)
        heartbeat.abandon(1)

    sys.excepthook = show_and_leave
    # Exit handlers run newest first, so this comes before JAX's, which would wait for the other ranks.
    atexit.register(heartbeat.leave_if_abandoned)
