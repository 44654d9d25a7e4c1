"""Reading a rank's place from its environment, and the rendezvous."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shunter
from shunter.launch.distributed import cluster, gpu_shares, init, protocol
from shunter.launch.distributed.rendezvous import Rendezvous, name_all
from shunter.launch.errors import UsageError
from tests.support.processes import PATIENCE, free_address, wait_for

SLURM_BATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "11"}
SLURM_STEP = SLURM_BATCH | {
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_STEP_NODELIST": "rack[1-2]node[07,09],spare",
}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "first", "MASTER_PORT": "29500"} | {
    "RANK": "3",
    "WORLD_SIZE": "4",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "2",
}
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SLURM_STEP, (9, 11, 1, 3, "rack1node07")),
        (SLURM_STEP | TORCHRUN, (3, 4, 1, 2, "first")),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, (3, 4, 1, 4, "127.0.0.1")),
        (
            OPEN_MPI | {"OMPI_MCA_orte_hnp_uri": "15.0;tcp://192.0.2.1,192.0.2.2:34"},
            (3, 4, 1, 2, "192.0.2.1"),
        ),
        (OPEN_MPI | {"SHUNTER_COORDINATOR": "[::1]:5000"}, (3, 4, 1, 2, "::1")),
        (HYDRA, (1, 2, 1, 2, "127.0.0.1")),
    ],
)
def test_place_in_a_job(environment, expected):
    member = cluster.detect(environment)
    assert (
        member.rank,
        member.ranks,
        member.local_rank,
        member.local_ranks,
        member.coordinator.host,
    ) == expected


def test_batch_script_and_stray_variables_are_no_job():
    assert cluster.detect(SLURM_BATCH | {"RANK": "1", "WORLD_SIZE": "2"}) is None


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (OPEN_MPI, "mpirun does not say where rank 0 runs"),
        ({"SHUNTER_RANK": "0"}, "SHUNTER_RANKS is not set"),
        (TORCHRUN | {"RANK": "4"}, "rank 4 of 4"),
    ],
)
def test_incomplete_environment(environment, message):
    with pytest.raises(UsageError, match=message):
        cluster.detect(environment)


@pytest.mark.parametrize(
    ("seen", "allocated", "taken"),
    [
        # A letter is a GPU, and a word what one rank sees.
        ("abcd abcd abcd abcd", True, "a b c d"),
        ("abcd efgh", True, "abcd efgh"),
        ("abcdefgh abcdefgh", True, "abcd efgh"),
        ("a b c d", True, "a b c d"),
        ("ab cd ab cd", True, "a c b d"),
        ("ab ab c", True, "a b c"),
        ("abcd abcd", False, "a b"),
        ("ab cd", False, "ab cd"),
        ("ab ba", False, "a b"),
    ],
)
def test_which_gpus_each_rank_takes(seen, allocated, taken):
    shares = gpu_shares.divide(seen.split(), allocated=allocated)
    assert [
        "".join(own[i] for i in share) for own, share in zip(seen.split(), shares, strict=True)
    ] == taken.split()


@pytest.mark.parametrize(
    ("seen", "allocated", "message"),
    [
        (["abcd"] * 8, True, "8 ranks but 4 visible GPUs"),
        (list("aabbccdd"), True, r"2 ranks but 1 visible GPU \(ranks 0-1\)"),
        (list("abcc"), False, r"2 ranks but 1 visible GPU \(ranks 2-3\)"),
        (["abcd"] * 3, True, "would leave 1 idle"),
        (["ab", "bc"], True, "Ranks 0 and 1 would both use b"),
        (["a", "b", "", ""], True, "Ranks 2-3 cannot see a GPU"),
    ],
)
def test_ranks_that_do_not_fit_their_gpus(seen, allocated, message):
    with pytest.raises(UsageError, match=message):
        gpu_shares.divide(seen, allocated=allocated)


def test_ranks_on_cpus_or_with_a_choice_of_their_own_are_left_alone():
    assert gpu_shares.divide([[], []], allocated=True) == [None, None]
    assert gpu_shares.divide([None, ["a", "b"]], allocated=True) == [None, [0, 1]]


def test_init_alone_opens_no_socket_and_may_come_late(monkeypatch):
    shunter.mesh()
    monkeypatch.setattr(cluster, "detect", lambda _: None)
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("init opened a socket"))
    shunter.init()
    shunter.init()
    shunter.progress()


def test_only_a_tpu_machine_leaves_finding_the_job_to_jax(monkeypatch):
    calls = []
    monkeypatch.setattr(init.jax.distributed, "initialize", lambda **options: calls.append(options))
    monkeypatch.setattr(init.private_api, "backends_have_started", lambda: False)
    monkeypatch.setattr(init, "_prepare_to_fail", lambda: None)
    monkeypatch.setattr(init, "_wants_cpu", lambda: False)
    for on_tpu in (False, True):
        monkeypatch.setattr(init.private_api, "on_tpu_machine", lambda: on_tpu)  # noqa: B023
        init.init(timeout=7)
        assert calls == [{"initialization_timeout": 7}] * on_tpu


def test_init_in_a_job_says_what_to_move(monkeypatch):
    shunter.mesh()
    for name, value in HYDRA.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="Move it above the first array"):
        shunter.init()


def attend(address, number, count=3, job="job", settings=None, seconds=PATIENCE, noun="rank"):
    rendezvous = Rendezvous(noun, number, count, address, job, settings or {}, seconds)
    try:
        if number == 0:
            links, welcome = rendezvous.lead(lambda _: {})
        else:
            link, (welcome,) = rendezvous.answer()
            links = {0: link}
    except UsageError as error:
        return str(error)
    for link in links.values():
        link.close()
    return welcome


def test_every_rank_hears_who_is_missing():
    address = free_address()
    with ThreadPoolExecutor() as pool:
        late = pool.submit(attend, address, 2, count=6)
        message = attend(address, 0, count=6, seconds=4)
    assert message.startswith(f"Ranks 1, 3-5 of 6 did not arrive at {address} within 4 s.")
    assert late.result() == message


def test_every_rank_hears_whose_settings_differ():
    address = free_address()
    with ThreadPoolExecutor() as pool:
        (message,) = set(pool.map(lambda r: attend(address, r, settings={"seed": r // 2, "lr": 1}), range(3)))
    assert "rank 2 differ from those of rank 0: seed is 1, not 0." in message


def test_strangers_do_not_disturb_a_rendezvous():
    def connect():
        try:
            return socket.create_connection(address)
        except OSError:
            return None

    address = free_address()
    with ThreadPoolExecutor() as pool:
        leader = pool.submit(attend, address, 0, count=2)
        with wait_for(connect, "rank 0"), connect() as health_check:
            health_check.sendall(b"GET / HTTP/1.1\r\n\r\n")
            assert "Another job is using" in attend(address, 1, count=2, job="another")
            assert attend(address, 1, count=2)["port"] == leader.result()["port"]


def test_node_0_can_be_replaced_while_the_others_wait():
    address = free_address()
    with ThreadPoolExecutor() as pool:
        with protocol.listen(address) as preempted:
            waiting = pool.submit(attend, address, 1, count=2, noun="node")
            preempted.accept()[0].close()
        assert attend(address, 0, count=2, noun="node", seconds=30) == waiting.result()


def test_another_node_can_be_replaced_while_node_0_waits():
    address = free_address()
    with ThreadPoolExecutor() as pool:
        leader = pool.submit(attend, address, 0, noun="node", seconds=30)
        preempted = Rendezvous("node", 1, 3, address, "job", {}, PATIENCE)
        with contextlib.closing(preempted._connect()) as link:
            link.send(preempted._hello())
        time.sleep(0.5)
        others = pool.map(lambda number: attend(address, number, noun="node", seconds=30), (1, 2))
        assert list(others) == [leader.result()] * 2
        assert "port" in leader.result()


def test_names_of_ranks():
    assert name_all("rank", [3]) == "rank 3"
    assert name_all("node", {7, 1, 5, 6}) == "nodes 1, 5-7"
