"""Makes an op from a reference, a sharding rule and backends.

A call passes through these files in order:

    op               the public object: checks the arguments and builds a request
    sharding/rules   names every dimension of the operands and results
    routes           decides how to reach a shard: directly, by `shard_map` or by `sharding/partitioning`
    sharding/layout  gives mesh axes to dimensions
    choice           picks a backend for the shard, by priority or from `tuning_cache`
    passes           the forward and backward passes of that backend, and `residuals` what lies between them
    shard_code       calls the backend, and checks what it returns
    primitive        the JAX primitive that carries a pass through `jit`, `grad` and `vmap`

`check` and `comparison` test a backend against its reference.
"""

from shunter.runtime.kernel.op import Kernel as Kernel
from shunter.runtime.kernel.op import kernel as kernel
