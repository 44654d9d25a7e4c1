"""Every use of a private JAX or Flax name. Each has a test, so that an upgrade fails there first.

Importing this changes nothing in JAX. `patches` holds every change. Only JAX's long-lived modules are
imported at the top of a file. The rest is looked up when it is used, so a name that moves costs one feature.
"""

# ruff: noqa: F403
from shunter.runtime.private_api.backends import *
from shunter.runtime.private_api.compiling import *
from shunter.runtime.private_api.effects import *
from shunter.runtime.private_api.flax_transforms import *
from shunter.runtime.private_api.kernels import *
from shunter.runtime.private_api.lowering import *
from shunter.runtime.private_api.meshes import *
from shunter.runtime.private_api.tracing import *
