"""Real JAX ranks over gloo, under each starter."""

import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml

from shunter.launch.distributed.protocol import LOOPBACK, free_port
from tests.launch.clusters import two_nodes
from tests.support import namespaces
from tests.support.processes import ROOT, Program, free_address, launch, launch_node, write_script

EXAMPLES = ROOT / "examples/clusters"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

# Joins, sums a batch that each rank holds part of, and lists the addresses that it listens on.
SUM_OF_ROWS = """
    import jax, numpy as np, psutil
    shunter.init()
    shunter.init()
    mesh = shunter.mesh()
    total = jax.jit(jax.numpy.sum)(shunter.shard_batch(10 ** shunter.local_rows(4, mesh), mesh))
    sockets = psutil.Process().net_connections()
    listening = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
    print(f"rank {jax.process_index()} of {jax.process_count()}: {total} on {sorted(listening)}", flush=True)
"""
# Rank 0 takes longer to save than mpirun would allow, and rank 1 leaves before it.
SAVES_SLOWLY = f"""{SUM_OF_ROWS}
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    print("ready", flush=True)
    while not asked:
        time.sleep(0.05)
    time.sleep(0 if jax.process_index() else 3)
    print("rank %d saved" % jax.process_index(), flush=True)
    sys.exit(143)
"""
FAILS_ON_RANK_ONE = """
    import jax
    shunter.init()
    assert jax.process_index() == 0, "planted"
    time.sleep(1000)
"""


def assert_two_ranks_summed(program):
    for rank in range(2):
        assert f"rank {rank} of 2: 1111 on ['127.0.0.1']" in program.succeeds().out


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_launched_ranks_join_on_loopback_alone(tmp_path):
    # With a proxy set, gRPC would send the job's traffic to it.
    proxy = {"https_proxy": f"http://{free_address()}", "no_proxy": ""}
    assert_two_ranks_summed(launch(tmp_path, "-n", 2, write_script(tmp_path, SUM_OF_ROWS), **proxy))


def preempt(program):
    """As a machine that shuts down does it: SIGTERM to every process but the ranks, which must hear of it."""
    program.wait_for_output("ready", times=2)
    family = psutil.Process(program.process.pid)
    for process in [family, *family.children(recursive=True)]:
        if "LOCAL_RANK" not in "".join(process.environ()):
            process.terminate()


def assert_two_ranks_summed_and_saved(program):
    for rank in range(2):
        assert f"rank {rank} of 2: 1111 on ['127.0.0.1']" in program.out, program.err
        assert f"rank {rank} saved" in program.out, program.out + program.err


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI: apt install openmpi-bin")
def test_open_mpi(tmp_path):
    def mpirun(source):
        command = [EXAMPLES / "mpirun.sh", write_script(tmp_path, source)]
        as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        return Program(
            tmp_path, command, HOSTS="localhost:2", PORT=str(free_port(LOOPBACK)), PATH=PATH, **as_root
        )

    preempt(preempted := mpirun(SAVES_SLOWLY))
    assert preempted.wait() == 143
    assert_two_ranks_summed_and_saved(preempted)
    # With JAX's own exit handler, rank 1 would wait for rank 0 until it aborted.
    failing = mpirun(FAILS_ON_RANK_ONE)
    assert failing.wait() == 1
    # mpirun tags each write that it reads, and Python prints that line in several.
    assert "AssertionError: planted" in failing.err.replace("[1,1]<stderr>:", "")


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("sbatch") and os.geteuid() == 0 and namespaces.available()),
    reason="needs root, namespaces, and: apt install slurmctld slurmd slurm-client munge iproute2",
)
@pytest.mark.parametrize("whom", ["--batch", "--full"])
def test_slurm(tmp_path, whom):
    command = [ROOT / "tests/launch/clusters/slurm.sh", write_script(tmp_path, SAVES_SLOWLY)]
    slurm = Program(tmp_path, command, PATH=PATH, WHEN_READY=f"scancel --signal=TERM {whom}")
    assert slurm.wait() == 143
    assert_two_ranks_summed_and_saved(slurm)


@pytest.mark.slow
@pytest.mark.skipif(not namespaces.available(), reason=namespaces.NEEDS)
def test_two_nodes_listen_on_the_network_between_them_alone(tmp_path):
    for rank, launcher in enumerate(two_nodes.run(tmp_path, write_script(tmp_path, SUM_OF_ROWS))):
        assert f"rank {rank} of 2: 1111 on ['10.0.0.{rank + 1}']" in launcher.succeeds().out


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch: pip install shunter[torch]")
def test_torchrun(tmp_path):
    command = [sys.executable, EXAMPLES / "torchrun.py", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", write_script(tmp_path, SAVES_SLOWLY)]
    preempt(torchrun := Program(tmp_path, command))
    assert torchrun.wait() == 143
    assert_two_ranks_summed_and_saved(torchrun)
    # What it prints when it starts the 30 s after which it kills the ranks.
    assert "death signal" not in torchrun.err


def test_kubernetes_counts_no_pod_of_a_preempted_job_as_failed(tmp_path):
    _, job = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    ignored = [rule for rule in job["spec"]["podFailurePolicy"]["rules"] if rule["action"] == "Ignore"]
    assert {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]} in ignored

    # The other pod has no such condition, and stops too.
    script, address = write_script(tmp_path, "print('ready'); time.sleep(1000)"), free_address()
    pods = [launch_node(tmp_path, node, address, "--restarts=3", script) for node in range(2)]
    for pod in pods:
        pod.wait_for_output("ready")
    pods[0].process.terminate()
    (status,) = {pod.wait() for pod in pods}
    assert {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [status]}} in ignored


@pytest.mark.slow
@pytest.mark.parametrize("example", ["loop_nnx.py", "loop_linen.py"])
def test_own_loop_gives_the_same_losses_on_one_and_four_ranks(tmp_path, example):
    script = ROOT / "examples" / example
    alone = losses(Program(tmp_path, [sys.executable, script]).succeeds().out)
    one_node = [EXAMPLES / "one_node.sh", "-n", 4, script, "--tensor", 2]
    together = Program(tmp_path, one_node, PATH=PATH).succeeds().out
    assert "on 4 devices" in together
    assert len(alone) == 10
    assert alone[-1] < 0.8 * alone[0]
    np.testing.assert_allclose(losses(together), alone, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "shunter.init(settings={'seed': rank})",
            "settings of rank 1 differ from those of rank 0: seed is 1, not 0",
        ),
        ("time.sleep(1000) if rank else shunter.init(timeout=1)", "Rank 1 of 2 did not arrive"),
        ("rank or shunter.init()", "Rank 1 ended without calling shunter.init()"),
        (
            "shunter.init(); import numpy; shunter.shard_batch(numpy.full(4, rank), shunter.mesh(tensor=2))"
            "; time.sleep(1000)",
            "Ranks 0 and 1 hold the same rows of the batch, but passed different data",
        ),
        (
            "shunter.init(); import numpy; mesh = shunter.mesh(data=2)"
            "; from shunter.runtime.sharding import agreement"
            "; shunter.shard_batch(numpy.ones(4), mesh); agreement._PATIENCE_SECONDS = 1"
            "; shunter.shard_batch(numpy.ones(4 - 2 * rank), mesh); time.sleep(1000)",
            "Rank 1 has rows for a batch of float32[4], and another rank has not",
        ),
        *(
            (
                "shunter.init(); from flax import nnx; make = lambda: nnx.Linear(4, 4, rngs=nnx.Rngs(rank))"
                f"; shunter.shard({given}, shunter.mesh(data=2)); time.sleep(1000)",
                "Ranks 0 and 1 hold different values of kernel.",
            )
            for given in ("make", "make()")
        ),
    ],
)
def test_ranks_that_disagree_are_named(tmp_path, source, message):
    launcher = launch(
        tmp_path, "-n", 2, write_script(tmp_path, f"rank = int(os.environ['SHUNTER_RANK'])\n{source}")
    )
    assert launcher.wait() != 0
    assert message in launcher.err.splitlines()[-1]


@pytest.mark.slow
def test_equal_settings_of_any_type_and_a_worker_that_imports_the_script_again(tmp_path):
    source = """
        import multiprocessing
        def double(x): return 2 * x
        shunter.init(settings={"set": set("abcdefgh"), "function": double, "keys": {1: 0, "a": 0}})
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [1, 2]))
        """
    assert launch(tmp_path, "-n", 2, write_script(tmp_path, source)).succeeds().out.count("[2, 4]") == 2


@pytest.mark.slow
def test_the_checks_between_ranks_allow_threads_part_meshes_and_outer_traces(tmp_path):
    source = """
        import jax, numpy as np, threading
        shunter.init()
        rank, weights, mesh = jax.process_index(), {"w": np.ones(4)}, shunter.mesh(tensor=3)
        if rank < 2:
            shunter.shard({"w": np.zeros(4)}, shunter.mesh(data=2, devices=jax.devices()[:2]))
        loader = threading.Thread(target=shunter.shard_batch, args=(np.ones(4), mesh))
        if rank:
            loader.start()
        shunter.shard(weights, mesh)
        if not rank:
            loader.start()
        loader.join()
        print(jax.eval_shape(lambda: shunter.shard(weights, mesh))["w"].shape)
        """
    assert launch(tmp_path, "-n", 3, write_script(tmp_path, source)).succeeds().out.count("(4,)") == 3


@pytest.mark.slow
def test_sigterm_is_not_swallowed(tmp_path):
    launcher = launch(
        tmp_path, "-n", 2, write_script(tmp_path, "shunter.init(); print('in'); time.sleep(1000)")
    )
    launcher.wait_for_output("] in", times=2)
    launcher.process.terminate()
    assert launcher.wait() == 143
    assert launcher.err.endswith("The job stopped as asked.\n")
