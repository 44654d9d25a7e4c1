"""A CuTe DSL kernel as an op: `stream + alpha * gain * branch`, written over `stream`.

It needs `pip install 'shunter[cutlass]'`. Without a Hopper GPU the op falls back to its reference.
"""

import cutlass
import jax
import jax.numpy as jnp
from cutlass import cute
from cutlass.jax import TensorSpec, cutlass_call

import shunter

THREADS = 128


def scaled_add(stream, branch, gain, *, alpha):
    return stream + alpha * gain * branch


@cute.kernel
def add_kernel(total: cute.Tensor, branch: cute.Tensor, gain: cute.Tensor, alpha: cutlass.Constexpr):
    row, block, _ = cute.arch.block_idx()
    feature = block * THREADS + cute.arch.thread_idx()[0]
    if feature < total.shape[0]:
        total[feature, row] = total[feature, row] + alpha * gain[feature] * branch[feature, row]


@cute.jit
def launch(stream, total: cute.Tensor, branch: cute.Tensor, gain: cute.Tensor, *, alpha: cutlass.Constexpr):
    features, rows = total.shape
    add_kernel(total, branch, gain, alpha).launch(
        grid=(rows, cute.ceil_div(features, THREADS), 1), block=(THREADS, 1, 1), stream=stream
    )


def on_shard(stream, branch, gain, *, alpha):
    """An ordinary `cutlass_call`: shunter passes none of its arguments, and so restricts none."""
    rows = stream.reshape(-1, gain.size)
    features_first = TensorSpec(layout=(1, 0), mode=(1, 0), static=True)
    call = cutlass_call(
        launch,
        output_shape_dtype=rows,
        input_spec=(features_first, features_first, TensorSpec(static=True)),
        output_spec=features_first,
        input_output_aliases={0: 0},
        allow_cuda_graph=True,
        compile_options="--gpu-arch sm_90a",
        alpha=alpha,
    )
    # Were `rows` a slice of a larger array, XLA would fuse the slice into the call and lose the alias.
    return call(jax.lax.optimization_barrier(rows), branch.reshape(rows.shape), gain).reshape(stream.shape)


def supports(*shards, alpha):
    if any(shard.dtype != jnp.float32 or shard.size == 0 for shard in shards):
        return "it takes float32 arrays that are not empty"
    return None


op = shunter.kernel(scaled_add, rule="... f, ... f, f -> ... f", split="f")
op.register("cutlass", on_shard, platform="cuda", capability="9.0", supports=supports)


def main():
    stream, branch = jax.random.normal(jax.random.key(0), (2, 8, 6, 200))
    gain = jnp.linspace(0.5, 1.5, 200)
    report = shunter.explain(lambda *operands: op(*operands, alpha=0.25), stream, branch, gain)
    print(report)
    print(shunter.check_backend(op, report.kernels[0].implementation, stream, branch, gain, alpha=0.25))


if __name__ == "__main__":
    main()
