"""A runtime layer for training Flax models on many devices.

Only the names in `__all__`, and the modules `ops`, `nnx`, `linen` and `host`, are public.
Each is imported on first use, so `import shunter` loads neither JAX nor a backend.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from shunter.runtime import pinned_pool as _pinned_pool

if TYPE_CHECKING:
    from shunter import host as host
    from shunter import linen as linen
    from shunter import nnx as nnx
    from shunter import ops as ops
    from shunter.launch.checkpoints.folder import Checkpoints as Checkpoints
    from shunter.launch.lifeline import progress as progress
    from shunter.launch.startup import init as init
    from shunter.layers.fuse.api import fuse as fuse
    from shunter.layers.llama.config import LlamaConfig as LlamaConfig
    from shunter.layers.llama.model import Llama as Llama
    from shunter.layers.swap.api import swap as swap
    from shunter.layers.swap.summary import swap_summary as swap_summary
    from shunter.layers.verify.api import verify as verify
    from shunter.runtime.batch_sharding import local_rows as local_rows
    from shunter.runtime.batch_sharding import shard_batch as shard_batch
    from shunter.runtime.explain.api import explain as explain
    from shunter.runtime.kernel import kernel as kernel
    from shunter.runtime.kernel.check import check_backend as check_backend
    from shunter.runtime.meshes import mesh as mesh
    from shunter.runtime.model_sharding import shard as shard
    from shunter.runtime.options import options as options
    from shunter.runtime.placement.host_adamw import host_adamw as host_adamw
    from shunter.runtime.placement.offload import offload as offload
    from shunter.runtime.placement.place import place as place
    from shunter.runtime.placement.remat import remat as remat
    from shunter.runtime.records import FallbackError as FallbackError
    from shunter.runtime.records import FallbackWarning as FallbackWarning
    from shunter.runtime.torch_bridge.api import from_torch as from_torch
    from shunter.runtime.torch_bridge.api import to_torch as to_torch
    from shunter.runtime.tuning.api import tune as tune

# By the time that a script asks for `offload`, its first array has started the backend.
_pinned_pool.widen()

_MODULES = ("host", "linen", "nnx", "ops")

# The module that defines each public name. The imports above repeat it for type checkers.
_HOMES: dict[str, str] = {
    "Checkpoints": "launch.checkpoints.folder",
    "FallbackError": "runtime.records",
    "FallbackWarning": "runtime.records",
    "Llama": "layers.llama.model",
    "LlamaConfig": "layers.llama.config",
    "host_adamw": "runtime.placement.host_adamw",
    "check_backend": "runtime.kernel.check",
    "explain": "runtime.explain.api",
    "from_torch": "runtime.torch_bridge.api",
    "fuse": "layers.fuse.api",
    "init": "launch.startup",
    "kernel": "runtime.kernel",
    "local_rows": "runtime.batch_sharding",
    "mesh": "runtime.meshes",
    "offload": "runtime.placement.offload",
    "options": "runtime.options",
    "place": "runtime.placement.place",
    "remat": "runtime.placement.remat",
    "progress": "launch.lifeline",
    "shard": "runtime.model_sharding",
    "shard_batch": "runtime.batch_sharding",
    "swap": "layers.swap.api",
    "swap_summary": "layers.swap.summary",
    "tune": "runtime.tuning.api",
    "to_torch": "runtime.torch_bridge.api",
    "verify": "layers.verify.api",
}

__all__ = [
    "Checkpoints",
    "FallbackError",
    "FallbackWarning",
    "Llama",
    "LlamaConfig",
    "check_backend",
    "explain",
    "from_torch",
    "fuse",
    "host",
    "host_adamw",
    "init",
    "kernel",
    "linen",
    "local_rows",
    "mesh",
    "nnx",
    "offload",
    "ops",
    "options",
    "place",
    "progress",
    "remat",
    "shard",
    "shard_batch",
    "swap",
    "swap_summary",
    "to_torch",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"shunter.{name}")
    if name == "__version__":
        return _version()
    if name == "_native" and importlib.util.find_spec("shunter._native") is None:
        raise ImportError(
            f"shunter was imported from {__path__[0]}, which has no native library. In a clone, Python finds "
            "the sources before an installed shunter: work from another folder, or use `pip install -e .`."
        )
    if name not in _HOMES:
        raise AttributeError(f"module 'shunter' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"shunter.{_HOMES[name]}"), name)
    return value


def _version() -> str:
    import importlib.metadata

    try:
        return importlib.metadata.version("shunter")
    except importlib.metadata.PackageNotFoundError:
        return "0+checkout"


def __dir__() -> list[str]:
    return list(__all__)
