"""Puts a model's arrays on a mesh: by the user's rules, then Flax's metadata, then FSDP."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen, nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shunter.runtime.intercept.lifting import is_node
from shunter.runtime.intercept.paths import Globs
from shunter.runtime.sharding import agreement

type Rules = Mapping[str, PartitionSpec]

# All-gathering a shorter vector, such as a bias or a norm's scale, costs more time than its memory is worth.
_SHORTEST_SPLIT_VECTOR = 2**16
_VECTORS = ("bias", "scale")  # Attention gives these a dimension for the heads.
_EXPERTS = ("gate", "up", "down")  # The stacked kernels of `MoE`.


def shard(model_or_tree: Any, mesh: Mesh, *, rules: Rules | None = None) -> Any:
    """Returns a model, or any tree of arrays, with each array laid out on `mesh`.

    An array takes the first rule that matches its path; failing that, its Flax partitioning metadata;
    failing that, it is split along its largest dimension that the `fsdp` axis divides, and the experts of
    an `MoE` over `expert` too. As with `jax.device_put`, the result may share buffers with the original, so
    donating it can delete those.

    Args:
        model_or_tree: An NNX model, Linen variables or any pytree, the same on every rank. Of a NumPy
            array a rank reads only its own shards, and a `jax.ShapeDtypeStruct` only gains a sharding.
            Or a function of no arguments that makes one, which is then made shard by shard, under `jit`.
        mesh: Any mesh.
        rules: `{glob: PartitionSpec}`, over paths such as `layers/0/mlp/kernel`. Dots may stand for the
            slashes, and Linen's leading `params` may be left out.

    Raises:
        ValueError: A rule matches nothing, a layout does not fit its array or the mesh, or two ranks hold
            different copies of an array.
    """
    if isinstance(model_or_tree, linen.Module):
        raise TypeError(
            "A Linen module holds no arrays. Shard its variables: "
            "shunter.shard(lambda: module.init(key, x), mesh)."
        )
    for glob, spec in (rules or {}).items():
        if isinstance(spec, str):
            raise TypeError(f"The sharding rule {glob!r} is a string. Write jax.P({spec!r}).")
    if _is_factory(model_or_tree):
        graph, arrays = _make_sharded(model_or_tree, mesh, rules or {})
    else:
        graph, arrays = _split(model_or_tree)
        leaves, structure = jax.tree.flatten(arrays)
        arrays = jax.tree.unflatten(
            structure, map(_put, leaves, _choose_shardings(arrays, mesh, rules or {}))
        )
    agreement.require_one_model(arrays, mesh)
    return arrays if graph is None else nnx.merge(graph, arrays)


def _is_factory(value: Any) -> bool:
    return isinstance(value, functools.partial) or (
        callable(value) and not isinstance(value, nnx.Pytree) and jax.tree_util.all_leaves([value])
    )


def _make_sharded(factory: Callable[[], Any], mesh: Mesh, rules: Rules) -> tuple[Any, Any]:
    @jax.jit
    def make() -> tuple[Any, Any]:
        # NNX refuses to make an annotated variable with no mesh in sight.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return _split(factory())

    graph, shapes = make.eval_shape()
    shardings = _choose_shardings(shapes, mesh, rules)
    leaves = jax.jit(lambda: jax.tree.leaves(make()[1]), out_shardings=shardings)()
    return graph, jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _split(tree: Any) -> tuple[Any, Any]:
    """Goes through NNX's graph where there is one, so that tied weights stay tied."""
    nodes = list(filter(is_node, jax.tree.leaves(tree, is_leaf=is_node)))
    if any(isinstance(node, nnx.Pytree) for node in nodes) or len(set(map(id, nodes))) < len(nodes):
        return nnx.split(tree, graph=True)
    return None, tree


def _choose_shardings(tree: Any, mesh: Mesh, rules: Rules) -> list[NamedSharding | None]:
    """One sharding for each leaf of `tree`, or None for a leaf that is not an array."""

    def is_box(value: Any) -> bool:
        return isinstance(value, nnx.Variable | linen.meta.AxisMetadata)

    shardings: list[NamedSharding | None] = []
    unused, paths = dict.fromkeys(rules), []
    for keys, box in jax.tree.leaves_with_path(tree, is_leaf=is_box):
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        paths.append(path)
        matching = [glob for glob in rules if _matches(path, glob)]
        for glob in matching:
            unused.pop(glob, None)
        spec = PartitionSpec(*rules[matching[0]]) if matching else _annotation(box)
        source = f"the rule {matching[0]!r}" if matching else "its Flax metadata"
        for leaf in jax.tree.leaves(box):
            if not hasattr(leaf, "shape"):
                shardings.append(None)
            elif spec is None:
                shardings.append(NamedSharding(mesh, _default_spec(path, leaf.shape, mesh)))
            else:
                _check(spec, leaf.shape, mesh, f"Cannot shard {path} {list(leaf.shape)} by {source}, {spec}")
                shardings.append(NamedSharding(mesh, spec))
    if unused:
        raise ValueError(
            f"The sharding rule {next(iter(unused))!r} matches no array. Mend it or remove it; "
            f"the paths begin {', '.join(paths[:4])}."
        )
    return shardings


def _matches(path: str, glob: str) -> bool:
    return any(Globs(glob).matches([name]) for name in (path, path.removeprefix("params/")))


def _annotation(box: Any) -> PartitionSpec | None:
    if isinstance(box, linen.LogicallyPartitioned):
        if not (box.rules or linen.get_logical_axis_rules()):
            return None
        return linen.logical_to_mesh_axes(box.names, box.rules)
    if isinstance(box, linen.Partitioned):
        return box.get_partition_spec()
    if isinstance(box, nnx.Variable) and (layout := box.get_metadata().get("out_sharding")):
        return layout.spec if isinstance(layout, NamedSharding) else nnx.spmd.get_var_pspec(box)
    return None


def _default_spec(path: str, shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    homes = mesh.shape.get("expert", 1)
    if homes > 1 and len(shape) >= 3 and shape[-3] % homes == 0 and path.rpartition("/")[2] in _EXPERTS:
        layers = [None] * (len(shape) - 3)  # If they are stacked, as for a scan.
        return PartitionSpec(*layers, "expert", *_fsdp_spec(path, shape[-2:], mesh))
    return _fsdp_spec(path, shape, mesh)


def _fsdp_spec(path: str, shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    shards = mesh.shape.get("fsdp", 1)
    dimensions = [index for index, size in enumerate(shape) if size % shards == 0]
    is_vector = len(shape) == 1 or path.rpartition("/")[2] in _VECTORS
    if shards == 1 or not dimensions or (is_vector and math.prod(shape) < _SHORTEST_SPLIT_VECTOR):
        return PartitionSpec()
    # With Explicit axes, `x @ kernel` is ill-typed if the batch and the outputs are split over the same axis.
    chosen = dimensions[0] if "fsdp" in mesh.explicit_axes else max(dimensions, key=shape.__getitem__)
    return PartitionSpec(*("fsdp" if index == chosen else None for index in range(len(shape))))


def _check(spec: PartitionSpec, shape: tuple[int, ...], mesh: Mesh, problem: str) -> None:
    if len(spec) > len(shape):
        raise ValueError(f"{problem}: it has too few dimensions. Put a narrower rule for it first.")
    for size, entry in zip(shape, spec, strict=False):
        axes = (entry,) if isinstance(entry, str) else tuple(entry or ())
        if unknown := [axis for axis in axes if axis not in mesh.shape]:
            raise ValueError(
                f"{problem}: the mesh has no axis {unknown[0]!r}. Use one of {', '.join(mesh.axis_names)}, "
                "or add it to the mesh."
            )
        if size % (shards := math.prod(mesh.shape[axis] for axis in axes)):
            raise ValueError(
                f"{problem}: {size} does not divide into {shards} shards. "
                f"Change the size of {' or '.join(axes)}, or split another dimension."
            )


def _put(leaf: Any, sharding: NamedSharding | None) -> Any:
    if sharding is None:
        return leaf
    if isinstance(leaf, jax.core.Tracer):
        return jax.device_put(leaf, sharding)
    if getattr(getattr(leaf, "sharding", None), "memory_kind", None) == "pinned_host":
        sharding = sharding.with_memory_kind("pinned_host")
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)
    if isinstance(leaf, jax.Array) and (sharding.is_fully_addressable or not leaf.is_fully_addressable):
        return jax.device_put(leaf, sharding)
    # Across ranks, `device_put` would all-gather every rank's whole copy in order to compare them.
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(
            _put(jax.random.key_data(leaf), sharding), impl=jax.random.key_impl(leaf)
        )
    whole = np.asarray(leaf)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: np.array(whole[index]))
