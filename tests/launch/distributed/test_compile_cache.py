"""Ranks never meet a program that some find in the compile cache and others have to compile."""

import json

import pytest

from tests.support.processes import launch, write_script

# One job tries each case in turn. A case is Python that names the folder, and may set the scene. Each then
# compiles a program COMPILES times, and prints whether it found the last in the cache.
CASES = """
    import json, shutil, jax, numpy as np
    from jax.experimental.compilation_cache import compilation_cache
    from shunter.launch.distributed import compile_cache
    shunter.init()
    rank, mesh, events, limit = jax.process_index(), shunter.mesh(), [], 0
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    x = shunter.shard_batch(np.ones((256, 256), jax.numpy.bfloat16), mesh)
    for case in sys.argv[1:]:
        exec(case)
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.reset_cache()
        for start in range(int(os.environ["COMPILES"])):
            events.clear()
            jax.clear_caches()
            assert jax.jit(lambda x: ((x + 1).T @ (x @ x.T) > limit).all())(x)
        print(json.dumps(events.count("/jax/compilation_cache/cache_hits")))
"""


def hits(launcher):
    """For each rank, those of each case."""
    lines = [line.removeprefix("[rank ").split("] ") for line in launcher.succeeds().out.splitlines()]
    return [[json.loads(line[1]) for line in lines if line[0] == rank and line[1].isdigit()] for rank in "01"]


@pytest.mark.slow
def test_the_cache_is_on_only_where_every_rank_would_find_the_same(tmp_path):
    (tmp_path / "file").touch()
    cases = {
        "folder = 'shared'": None,
        "folder = f'rank{rank}'": "rank 1 cannot see rank 0's rank0",
        # One name, and a copy of a warm cache behind it on each node.
        "shutil.copytree('shared', f'node{rank}/cache'); os.chdir(f'node{rank}'); folder = 'cache'": (
            "rank 1 cannot see rank 0's cache"
        ),
        "os.chdir('..'); folder = 'file/cache'": "rank 0 cannot write in file/cache",
        "compile_cache._in_every_key = lambda: [rank]; folder = 'shared/'": "rank 1 would not find",
        "compile_cache._PATIENCE_SECONDS = 1; time.sleep(3 * rank); folder = 'late'": "not every rank began",
    }
    launcher = launch(tmp_path, "-n", 2, write_script(tmp_path, CASES), *cases, COMPILES="2")
    first, second = hits(launcher)
    assert (first, second[1:]) == ([1, 0, 0, 0, 0, 0], [0] * 5)
    warnings = [line for line in launcher.err.splitlines() if "The compile cache is off" in line]
    for warning, reason in zip(warnings, filter(None, cases.values()), strict=True):
        assert reason in warning
    assert not list(tmp_path.rglob(".shunter-*"))


@pytest.mark.gpu
def test_a_restart_on_gpus_does_not_wait_in_the_autotuner(tmp_path):
    def start(*cases, **environment):
        # The other GPU tests turn autotuning off.
        environment |= {"XLA_FLAGS": "", "COMPILES": "1"}
        return launch(tmp_path, "-n", 2, "--share-gpus", script, *cases, **environment)

    script = write_script(tmp_path, CASES)
    # A second program, since XLA keeps a program's tuning for as long as the job lasts.
    assert hits(start("folder = 'shared'", "limit = 1; folder = 'own'")) == [[0, 0], [0, 0]]
    # Rank 0 has both now. Rank 1 lacks the second, as on a node with a cache of its own.
    restart = start("folder = 'shared'", "limit = 1; folder = 'empty' if rank else 'own'")
    assert hits(restart) == [[1, 0], [1, 0]]
