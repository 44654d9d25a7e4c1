"""Runs Python on the host from inside a compiled program.

calls, taps      the public functions, and what each does on the host
site             the primitive that carries them through `jit`, `grad` and `vmap`
lowering         decides which devices run a site, and on which shards
handler          one device's custom call, or JAX's callback on a platform with no handler
scope            the surroundings in which a user's function runs; `deadlocks` watches its waits
library          loads the native library
"""

# This registers the primitives' lowering rule.
from shunter.runtime.host import lowering as lowering
