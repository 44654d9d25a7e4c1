"""Every change that shunter makes to JAX and Orbax, in one table. docs/reference/patches.md repeats it.

Importing this applies none. The code that needs one calls its `install()`. A patch then lasts as long as the
process, so each must pass on untouched what it is not meant for.
"""

from shunter.runtime.private_api.patches import (
    compiler_options,
    control_flow,
    exceptions,
    host_memory,
    orbax_locks,
    scan_hoisting,
    tokens,
    waits,
)
from shunter.runtime.private_api.patches.installing import Patch

TABLE = (
    SCAN := Patch(
        "effects in scan",
        "under grad, JAX would lift a tap out of a scan, and run it once or never",
        scan_hoisting.keep_effects_in_scans,
        scan_hoisting.effects_stay_in_scans,
    ),
    WHILE := Patch(
        "effects in while_loop",
        "remat would run a while_loop's taps twice",
        control_flow.run_while_once,
        control_flow.while_runs_once,
    ),
    VMAP := Patch(
        "effects under vmap",
        "vmap would run the taps of a branch that an entry did not take",
        control_flow.refuse_mapped_conditions,
        control_flow.mapped_conditions_are_refused,
    ),
    ORDER := Patch(
        "order of steps",
        "JAX would start a step with an ordered tap only after the last had ended",
        tokens.order_by_device,
        tokens.second_step_takes_a_ready_token,
    ),
    THREADS := Patch(
        "steps of other threads",
        "at exit, JAX would wait only for the main thread's taps",
        tokens.share_tokens,
        tokens.tokens_are_shared,
    ),
    WAITS := Patch(
        "waits in callbacks",
        "a callback that waited for its own step would hang for ever",
        waits.check_waits,
        waits.waits_are_checked,
    ),
    EXCEPTIONS := Patch(
        "callback exceptions",
        "the caller would get only the text of a callback's exception",
        exceptions.ask_finders,
        exceptions.found_exception_is_raised,
    ),
    HOST_ORDER := Patch(
        "order with host memory",
        "JAX cannot lower a program that has both an ordered callback and host memory",
        host_memory.count_tokens,
        host_memory.ordered_effects_are_lowered,
    ),
    HOST_DONATION := Patch(
        "donated host memory",
        "JAX would reuse a donated host buffer for a result on the device, and abort",
        host_memory.donate_within_each_memory,
        host_memory.donations_keep_their_memory,
    ),
    COMPILER_OPTIONS := Patch(
        "compiler options",
        "a stream region needs an XLA option, which only the caller of jax.jit can give",
        compiler_options.read_defaults,
        compiler_options.defaults_reach_xla,
    ),
    ORBAX_LOCKS := Patch(
        "Orbax's locks",
        "Orbax cannot save on a file system that has no flock",
        orbax_locks.lock_by_creating_a_file,
        orbax_locks.locks_are_files,
    ),
)
