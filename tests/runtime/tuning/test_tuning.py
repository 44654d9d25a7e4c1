"""`shunter.tune`, on a clock that the backends move, so that no result depends on the machine's load."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shunter
from shunter.runtime.hardware import HOST
from shunter.runtime.kernel import tuning_cache
from shunter.runtime.tuning import measure
from tests.runtime.kernel.opaque import in_numpy, make_mesh, put
from tests.support.processes import Program, write_script

X = jax.ShapeDtypeStruct((8, 4), jnp.float32)
CLEAR_CACHES = jax.clear_caches


class Clock:
    """Time passes only when a backend says so."""

    now = 0.0

    def perf_counter(self):
        self.now += 1e-9
        return self.now

    def taking(self, seconds, x):
        def wait(x):
            self.now += seconds
            return x

        return in_numpy(wait, x, x)


@pytest.fixture(autouse=True)
def clock(tmp_path, monkeypatch):
    monkeypatch.setenv("SHUNTER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(measure, "time", clock := Clock())
    monkeypatch.setattr(measure, "_ROUNDS", 1)
    monkeypatch.setattr(measure, "_TURNS", 2)
    # Other tests keep their compiled programs, and these make a new op for each trace that matters.
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    return clock


def racing(clock, reference=0.9, **backends):
    """`backends` gives each one's seconds, the default first."""
    op = shunter.kernel(lambda x: 2 * clock.taking(reference, x), "... k -> ... k", name="double")
    for rank, (name, seconds) in enumerate(backends.items()):
        op.register(name, lambda x, seconds=seconds: 2 * clock.taking(seconds, x), priority=9 - rank)
    return op


def serving(op, x=X):
    (kernel,) = shunter.explain(op, x).kernels
    return kernel


def as_a_new_process():
    tuning_cache._loaded.clear()


def test_the_fastest_serves_at_those_shapes_and_in_later_processes(clock):
    (tuned,) = shunter.tune(racing(clock, default=0.5, quick=0.1), X)
    assert [(t.backend, round(t.milliseconds)) for t in tuned.timings] == [
        ("default", 500),
        ("quick", 100),
        ("xla", 900),
    ]
    assert "*   100.000 ms  quick" in repr(tuned)
    as_a_new_process()
    op = racing(clock, default=0.5, quick=0.1)
    kernel = serving(op)
    assert (kernel.implementation, kernel.reason) == ("quick", "measured fastest at these shapes")
    assert kernel.rejected["default"] == "measured 500 ms against 100 ms"
    assert serving(op, jnp.ones((3, 4))).implementation == "default"
    with shunter.options(implementation="default"):
        assert serving(op).implementation == "default"


def test_a_step_that_was_traced_before_takes_the_new_choice(clock, monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", CLEAR_CACHES)
    step = jax.jit(racing(clock, default=0.5, quick=0.1))
    assert shunter.explain(step.lower(X)).summary() == "double=default"
    shunter.tune(step, X)
    assert shunter.explain(step.lower(X)).summary() == "double=quick"


def test_plain_jax_may_win_and_that_is_no_fallback(clock):
    shunter.tune(racing(clock, reference=0.1, default=0.5), X)
    with shunter.options(strict=True):
        kernel = serving(racing(clock, default=0.5))
    assert (kernel.implementation, kernel.fallback) == ("xla", False)


def test_a_tie_keeps_the_default(clock):
    assert shunter.tune(racing(clock, default=0.5, other=0.495), X)[0].chosen.backend == "default"


def test_tilings_are_timed_with_the_backward_pass_if_the_step_has_one(clock):
    def make():
        op = shunter.kernel(
            lambda x: jnp.sin(x) + 0 * clock.taking(9, jax.lax.stop_gradient(x)), "... -> ...", name="sin"
        )

        def fwd(x, tiling):
            return jnp.sin(clock.taking(tiling / 100, x)), x

        def bwd(x, cotangent, tiling):
            return (clock.taking(1 / tiling, cotangent) * jnp.cos(x),)

        op.register("tiled", lambda x, tiling: fwd(x, tiling)[0], vjp=(fwd, bwd), tilings=(4, 1, 10))
        return op

    assert serving(make()).tiling == "4"
    assert shunter.tune(make(), X)[0].chosen.tiling == "1"
    op = make()
    assert shunter.tune(jax.value_and_grad(lambda x: op(x).sum()), X)[0].chosen.tiling == "10"
    assert serving(make()).tiling == "10"


def test_a_backend_that_is_wrong_or_fails_is_never_chosen(clock):
    op = racing(clock, default=0.5)
    op.register("wrong", lambda x: 3 * x, priority=0)
    op.register("broken", lambda x: 1 / 0, priority=0)
    (tuned,) = shunter.tune(op, X)
    assert tuned.chosen.backend == "default"
    assert {timing.backend: timing.failure for timing in tuned.timings if timing.failure} == {
        "wrong": "its results differ from xla's by 0.5",
        "broken": "ZeroDivisionError: division by zero",
    }


def test_an_op_gives_the_values_that_it_is_timed_on(clock):
    seen = set()
    op = shunter.kernel(
        lambda x, n: x * n, "..., ... -> ...", name="times", example=lambda x, n: {1: x.shape[0]}
    )
    op.register("spy", lambda x, n: x * in_numpy(lambda n: seen.update(np.ravel(n)) or n, n, n))
    shunter.tune(op, X, jax.ShapeDtypeStruct(X.shape, jnp.int32))
    assert seen == {8}


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_on_a_mesh_the_shard_is_timed(kind, clock):
    def make():
        op = shunter.kernel(lambda x: 2 * x, "... k -> ... k", name="double")
        op.register("xla", lambda x: 2 * clock.taking(0.9, x))
        op.register("unasked", lambda x: 2 * clock.taking(0.1, x), priority=0)
        return op

    with jax.set_mesh(mesh := make_mesh(kind)):
        x = put(np.ones((8, 4), np.float32), mesh, "data")
        assert [tuned.call for tuned in shunter.tune(make(), x)] == ["double(float32[2,4])"]
        assert serving(make(), x).implementation == "unasked"


@pytest.mark.parametrize(
    "content",
    [b"", b'{"calls": {"a"', b"\xff\x00\x01", b"[]", b'{"calls": {"a": {"backend": "b"}}}', b"[" * 100_000],
    ids=["empty", "cut short", "binary", "a list", "a field missing", "nested"],
)
def test_a_damaged_cache_is_ignored_with_a_warning_and_written_again(content, clock):
    path = tuning_cache.path_for(HOST)
    path.parent.mkdir()
    path.write_bytes(content)
    with pytest.warns(UserWarning, match="Ignoring the damaged tuning cache"):
        assert serving(racing(clock, default=0.5, quick=0.1)).implementation == "default"
    shunter.tune(racing(clock, default=0.5, quick=0.1), X)
    assert json.loads(path.read_text())["calls"]["double(float32[8,4])"]["backend"] == "quick"


def test_earlier_results_are_kept_and_other_versions_do_not_use_them(clock, monkeypatch):
    for x in (X, jnp.ones((3, 4))):
        shunter.tune(racing(clock, default=0.5, quick=0.1), x)
        as_a_new_process()
    assert len(json.loads(tuning_cache.path_for(HOST).read_text())["calls"]) == 2
    monkeypatch.setattr(tuning_cache, "_versions", lambda: {"jax": "99"})
    assert serving(racing(clock, default=0.5, quick=0.1)).implementation == "default"


def test_a_cache_that_cannot_be_written_loses_nothing_in_this_process(clock, tmp_path):
    (tmp_path / "tuning").write_text("a file is in the way")
    with pytest.warns(UserWarning, match="Cannot write the tuning cache"):
        shunter.tune(racing(clock, default=0.5, quick=0.1), X)
    assert serving(racing(clock, default=0.5, quick=0.1)).implementation == "quick"


@pytest.mark.slow
def test_ranks_with_different_caches_and_different_timings_choose_alike(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, json
        from shunter.runtime.hardware import HOST
        from shunter.runtime.kernel import tuning_cache
        from shunter.runtime.tuning import measure
        shunter.init()
        rank, names = jax.process_index(), "ab"
        os.environ["SHUNTER_CACHE_DIR"] = f"cache{rank}"
        entries = {"sin(float32[4])": tuning_cache.Entry(names[rank], {}, {})}
        tuning_cache._save(tuning_cache.path_for(HOST), entries)
        op = shunter.kernel(jax.numpy.sin, "... -> ...")
        for name in names:
            op.register(name, jax.numpy.sin, priority=0)
        measure.timings = lambda *_: [measure.Timing(n, None, 1 if n == names[rank] else 9) for n in names]
        before = shunter.explain(op, jax.numpy.ones(4)).summary()
        shunter.tune(op, jax.numpy.ones(6))
        with open(f"rank{rank}", "w") as file:
            json.dump([before, shunter.explain(op, jax.numpy.ones(6)).summary()], file)
        """,
    )
    job = Program(tmp_path, [sys.executable, "-m", "shunter", "launch", "-n", 2, script])
    assert job.wait() == 0, job.out + job.err
    first, second = (json.loads((tmp_path / f"rank{rank}").read_text()) for rank in range(2))
    assert first == second and first[0] in ("sin=a", "sin=b") and first[1] == "sin=a"


@pytest.mark.slow
def test_the_command(capsys):
    from shunter.launch.cli.main import main

    with pytest.raises(SystemExit, match="0"):
        main(["tune", "--batch", "8", "--seq", "16"])
    assert "each op of this step has one way to run" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "--batch", "3"])
    assert "--batch 3 does not divide" in capsys.readouterr().err


def test_an_evaluation_step_does_not_bring_back_a_backend_whose_gradient_is_wrong(clock):
    op = shunter.kernel(
        lambda x: jnp.sin(x) + 0 * clock.taking(0.9, jax.lax.stop_gradient(x)), "... -> ...", name="sine"
    )
    wrong = (lambda x: (jnp.sin(x), x), lambda x, cotangent: (-jnp.cos(x) * cotangent,))
    op.register("fast", jnp.sin, priority=0, vjp=wrong)
    step = jax.value_and_grad(lambda x: (op(x) ** 2).sum())
    assert [shunter.tune(fn, X)[0].chosen.backend for fn in (step, op)] == ["xla", "fast"]
    (entry,) = tuning_cache._read(tuning_cache.path_for(HOST)).values()
    assert entry.backend == "xla"
    assert list(tuning_cache._entries(HOST).values()) == [entry]


def test_the_timings_of_an_op_with_no_name_are_not_kept():
    op = shunter.kernel(lambda x: jnp.sin(x), "... -> ...")
    op.register("other", jnp.sin)
    with pytest.warns(UserWarning, match="Give name="):
        shunter.tune(lambda x: op(x) + 1, X)
    assert not tuning_cache._entries(HOST)
