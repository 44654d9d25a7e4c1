"""Streams, memory and kernels, which only a GPU has."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shunter import from_torch, ops, options, to_torch

pytestmark = pytest.mark.gpu

A_SECOND = 1_700_000_000  # In the GPU's cycles.


def test_work_follows_the_current_stream_and_the_host_does_not_wait(torch):
    pick = to_torch(lambda x, rows: x[rows] * 2)
    x, rows = torch.zeros(1 << 20, device="cuda", requires_grad=True), torch.arange(1 << 20, device="cuda")

    def step(delay):
        torch.cuda._sleep(delay)
        y = pick(x + 3, rows)
        return y + 1, torch.autograd.grad(y, x, y.detach())[0]

    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        for _ in range(2):  # Loading a kernel, or a first allocation, may wait for the GPU.
            step(A_SECOND // 10)
        torch.cuda.synchronize()
        step(A_SECOND)
        y, gradient = step(0)  # Into the memory that the step before has yet to use.
        assert not side.query()
        assert (y.unique().tolist(), gradient.unique().tolist()) == ([7], [12])


def test_a_bad_int64_on_a_busy_stream_gives_nan_then_an_error_and_the_gpu_lives(torch):
    pick, shift = to_torch(lambda x, rows: x[rows] * 2), to_torch(lambda rows: rows + 1)
    x = torch.arange(3.0, device="cuda", requires_grad=True)
    good, bad = torch.tensor([2, 1], device="cuda"), torch.tensor([2, 2**32 + 1], device="cuda")

    def step(rows, delay):
        torch.cuda._sleep(delay)
        y = pick(x, rows)
        return y, torch.autograd.grad(y, x, y.detach())[0]

    for _ in range(2):  # Loading a kernel, or a first allocation, may wait for the GPU.
        step(good, A_SECOND // 10)
        shift(good)
    torch.cuda.synchronize()
    results = step(bad, A_SECOND)
    assert not torch.cuda.current_stream().query()
    assert all(result.isnan().all() for result in results)
    with pytest.raises(OverflowError, match=r"earlier call, argument 1 .*int64"):
        pick(x, good)
    torch.cuda._sleep(A_SECOND // 10)
    with pytest.raises(OverflowError, match=r"^argument 0 .*int64"):
        shift(bad)
    assert [result.tolist() for result in step(good, A_SECOND // 10)] == [[4, 2], [0, 4, 8]]


def test_a_bad_int64_in_the_last_call_is_reported_at_exit(torch):
    script = (
        "import shunter, torch\n"
        "half, rows = shunter.to_torch(lambda rows: rows / 2), torch.ones(2, device='cuda').long()\n"
        "for given in rows, rows, rows << 32:\n"
        f"    torch.cuda._sleep({A_SECOND // 2})\n"
        "    half(given)"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert "shunter: In an earlier call, argument 0" in ended.stderr


def test_1000_calls_on_side_streams_with_tensors_freed_at_once(torch):
    ours, streams = to_torch(lambda x: jnp.cumsum(x) * 2), [torch.cuda.Stream(), torch.cuda.Stream()]
    wrong, memory = [torch.zeros((), device="cuda", dtype=torch.int64) for _ in streams], []
    steps = torch.arange(1, 1 + (1 << 18), device="cuda", dtype=torch.int32)
    torch.cuda.synchronize()
    for i in range(1000):
        with torch.cuda.stream(streams[i % 2]):
            torch.cuda._sleep(20_000 * (i % 7))
            y = ours(torch.full((1 << 18,), i, device="cuda", dtype=torch.int32))
            torch.full((1 << 18,), -1, device="cuda", dtype=torch.int32)  # Takes the freed input's place.
            wrong[i % 2] += (y != steps * (2 * i)).sum()
            del y
        if i in (99, 999):
            torch.cuda.synchronize()
            memory.append((torch.cuda.memory_reserved(), jax.devices()[0].memory_stats()["pool_bytes"]))
    assert [count.item() for count in wrong] == [0, 0]
    assert memory[0] == memory[1]


def test_jax_leaves_the_gpu_to_torch(torch, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    script = (
        "import jax, shunter, torch\n"
        "shunter.to_torch(jax.numpy.cumsum)(torch.ones(1 << 20, device='cuda'))\n"
        "print(jax.devices()[0].memory_stats()['pool_bytes'])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 1 << 30


def test_a_cuda_graph_is_refused(torch):
    double, x = to_torch(lambda x: x * 2), torch.ones(8, device="cuda")
    double(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x + 1
        with pytest.raises(RuntimeError, match="CUDA graph cannot hold"):
            double(x)
    assert double(x).sum() == 16


def test_a_bare_mosaic_kernel_on_a_transposed_tensor(torch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def subtract(x, y, out):
        out[...] = x[...] - y[...]

    kernel = plgpu.kernel(subtract, out_type=jax.ShapeDtypeStruct((64, 64), jnp.float32))
    x, y = torch.randn(2, 64, 64, device="cuda")
    ours = to_torch(lambda y, x: kernel(x, y))
    assert torch.equal(ours(y, x.T), x.T - y)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(A_SECOND // 20)
        assert torch.equal(ours(y * 2, x), x - y * 2)


def test_a_cutlass_kernel(torch):
    pytest.importorskip("cutlass", reason="needs the cutlass extra")
    x = torch.randn(256, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    scale = torch.randn(1024, device="cuda", requires_grad=True)
    cotangent = torch.randn_like(x)
    ours = to_torch(functools.partial(ops.rms_norm, implementation="cutlass"))(x, scale)
    twin = torch.nn.functional.rms_norm(x.float(), (1024,), scale, 1e-6).bfloat16()
    both = [(y, torch.autograd.grad(y, (x, scale), cotangent)) for y in (ours, twin)]
    torch.testing.assert_close(*both, atol=5e-2, rtol=2e-2)


def test_options_reach_the_backward_pass_on_its_own_thread(torch):
    q = torch.randn(2, 256, 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    cotangent = torch.randn_like(q)
    with options(implementation="mosaic_gpu", strict=True):
        ours = to_torch(ops.attention)(q, q, q, is_causal=True)
    wide = q.float().transpose(1, 2)
    twin = torch.nn.functional.scaled_dot_product_attention(wide, wide, wide, is_causal=True)
    both = [(y, torch.autograd.grad(y, q, cotangent)) for y in (ours, twin.transpose(1, 2).bfloat16())]
    torch.testing.assert_close(*both, atol=0.1, rtol=5e-2)


def test_from_torch_works_on_xlas_buffers_and_stream(torch):
    seen = []

    def slow_double(x):
        seen.append((x.data_ptr(), torch.cuda.current_stream().cuda_stream))
        torch.cuda._sleep(A_SECOND // 20)
        return x * 2

    x = jnp.arange(1024.0)
    y = jax.jit(lambda x: from_torch(slow_double, x)(x) + 1)(x)
    np.testing.assert_array_equal(y, np.arange(1024.0) * 2 + 1)
    assert seen[0][0] == x.unsafe_buffer_pointer()
    assert seen[0][1] != torch.cuda.current_stream().cuda_stream


def test_a_kept_view_of_xlas_buffer_is_refused(torch):
    kept, x = [], jnp.ones(8)
    with pytest.raises(RuntimeError, match="kept a view"):
        from_torch(lambda x: kept.append(x) or x, x)(x).block_until_ready()
