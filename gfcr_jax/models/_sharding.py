"""A device mesh, and the rules that map arrays' logical axes onto it."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gfcr_jax.errors import require
from gfcr_jax.models._config import DecoderConfig

MESH_AXES = ("data", "fsdp", "tensor")
_SPARE = "spare"
DEFAULT_RULES: dict[str, tuple[str, ...]] = {
    "embed": ("fsdp",),  # the hidden axis of stored weights, their gradients and the optimiser's state
    "compute_embed": (),  # that axis while the model runs; unsharded, or each token would gather it
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "slots": ("data", "fsdp"),  # the KV cache's pages, and the sequences that decode
    "tokens": ("data", "fsdp"),  # the learner's microbatches, one on each shard
    "groups": (),  # the pool's rows; replicated, as it is small and every decode step writes to it
}

_WEIGHT_AXES = {
    "adapter": (None, None),
    "tower": (),
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "in_proj"), ("embed", "heads")),
    **dict.fromkeys(("o_proj", "out_proj"), ("heads", "embed")),
    **dict.fromkeys(("gate_proj", "up_proj"), ("embed", "mlp")),
    "down_proj": ("mlp", "embed"),
    **dict.fromkeys(("embed", "lm_head"), ("vocab", "embed")),
}
# By default, the tensor axis is the smallest that fits a device's bfloat16 weights into this many bytes.
_COMPUTE_BYTES = 4 * 2**30

Axes = tuple[str | None, ...]
Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where arrays live. With no mesh, everything is on one device and the methods change nothing."""

    mesh: Mesh | None = None
    rules: tuple[tuple[str, tuple[str, ...]], ...] = tuple(DEFAULT_RULES.items())
    spare_joins: str | None = None
    """Which of `MESH_AXES` the mesh's fourth axis is part of; see `split`."""

    @property
    def sizes(self) -> dict[str, int]:
        """Of each of `MESH_AXES`."""
        return {axis: self._size(self._parts(axis)) for axis in MESH_AXES}

    def ways(self, axis: str | None) -> int:
        """Into how many shards a logical axis is cut."""
        return self._size(self._mesh_axes(axis))

    def dividing(self, axis: str | None, size: int) -> str | None:
        """The logical axis, or None if its shards do not divide `size`, which must then stay whole."""
        return axis if size % self.ways(axis) == 0 else None

    def sharding(self, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding | None:
        """The sharding for leading `axes`. An axis whose size in `shape` does not divide is replicated."""
        if self.mesh is None:
            return None
        return NamedSharding(self.mesh, self._spec(tuple(map(self.dividing, axes, shape))))

    def weight_sharding(
        self, name: str, shape: Sequence[int], *leading: str | None, compute: bool = False
    ) -> NamedSharding | None:
        """The sharding of a weight or of its optimiser state. `name` is any path with its layer's name."""
        if "experts" in name and len(shape) == len(leading) + 3:  # a matrix for each
            leading = (*leading, None)
        is_matrix = len(shape) == len(leading) + 2
        axes = next((axes for part, axes in _WEIGHT_AXES.items() if part in name and is_matrix), ())
        own = ("compute_embed" if compute and axis == "embed" else axis for axis in axes)
        return self.sharding((*leading, *own), shape)

    def constrain(self, tree: Tree, *axes: str | None) -> Tree:
        """Inside `jax.jit`, shards the leading axes of every array in `tree`, and replicates the rest."""
        return self._constrain(tree, lambda path, shape: self.sharding(axes, shape))

    def constrain_weights(self, tree: Tree, *leading: str | None, compute: bool = False) -> Tree:
        """Inside `jax.jit`, shards a model, its parameters or gradients, or an optimiser's state.

        Each array may have `leading` axes before a weight's own.
        """
        return self._constrain(
            tree, lambda path, shape: self.weight_sharding(path, shape, *leading, compute=compute)
        )

    def split(self, tensor: int) -> tuple["Layout", "Layout"]:
        """This layout, and the learner's, whose `tensor` axis has this size and whose `fsdp` has the rest.

        A program can have only one mesh, so the devices that they count differently get an axis of their own.
        """
        assert self.mesh is not None
        data, fsdp, whole = self.mesh.devices.shape
        mesh = Mesh(
            self.mesh.devices.reshape(data, fsdp, whole // tensor, tensor), ("data", "fsdp", _SPARE, "tensor")
        )
        learner_rules = tuple((dict(self.rules) | {"compute_embed": ()}).items())
        return Layout(mesh, self.rules, "tensor"), Layout(mesh, learner_rules, "fsdp")

    def per_shard(
        self, function: Callable[..., Any], inputs: tuple[Axes, ...], output: Axes
    ) -> Callable[..., Any]:
        """`function` run by each device on its own shards, so that the compiler cannot gather them."""
        if self.mesh is None:
            return function
        in_specs = tuple(map(self._spec, inputs))
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=self._spec(output), check_vma=False
        )

    def shard_index(self, axis: str) -> jax.Array | int:
        """Inside `per_shard`, which shard of a logical axis this device holds."""
        return jax.lax.axis_index(self._mesh_axes(axis)) if self.ways(axis) > 1 else 0

    def cut_over(self, axis: str | None) -> tuple[str, ...]:
        """Inside `per_shard`, the mesh axes for a collective over a logical axis. None if it is whole."""
        return self._mesh_axes(axis) if self.ways(axis) > 1 else ()

    def _mesh_axes(self, axis: str | None) -> tuple[str, ...]:
        return tuple(part for name in dict(self.rules)[axis] for part in self._parts(name)) if axis else ()

    def _parts(self, name: str) -> tuple[str, ...]:
        if name != self.spare_joins:
            return (name,)
        return (_SPARE, name) if name == "tensor" else (name, _SPARE)

    def _size(self, mesh_axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[name] for name in mesh_axes) if self.mesh else 1

    def _spec(self, axes: Axes) -> PartitionSpec:
        return PartitionSpec(*(self._mesh_axes(axis) or None for axis in axes))

    def _constrain(self, tree: Tree, sharding_of: Callable[[str, Sequence[int]], Any]) -> Tree:
        def constrain(path: Any, x: jax.Array) -> jax.Array:
            return jax.lax.with_sharding_constraint(x, sharding_of(jax.tree_util.keystr(path), np.shape(x)))

        return tree if self.mesh is None else jax.tree.map_with_path(constrain, tree)


ONE_DEVICE = Layout()


def place(array: np.ndarray, sharding: NamedSharding | None) -> jax.Array:
    """Sends each of this process's devices its own piece of an array that every process holds."""
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def make_layout(
    devices: Sequence[Any], model: DecoderConfig, sizes: Mapping[str, int | None], rules: Mapping[str, Any]
) -> Layout:
    """The layout over `devices`. Sizes that are None are chosen, and `rules` replace the default ones."""
    check_mesh(len(devices), sizes, rules)
    shape = {axis: size for axis, size in sizes.items() if size}
    left = len(devices) // math.prod(shape.values())
    if "tensor" not in shape:
        useful = [ways for ways in range(1, left + 1) if left % ways == model.num_kv_heads % ways == 0]
        enough = (ways for ways in useful if 2 * model.weight_count / ways <= _COMPUTE_BYTES)
        shape["tensor"] = left if len(shape) == 2 else next(enough, useful[-1])
        left //= shape["tensor"]
    if "fsdp" not in shape:
        shape["fsdp"] = left if "data" in shape else math.gcd(left, model.hidden_size)
        left //= shape["fsdp"]
    shape.setdefault("data", left)

    grid = _arranged(devices, [shape[axis] for axis in MESH_AXES])
    layout = Layout(Mesh(grid, MESH_AXES), _checked_rules(rules))
    require(
        model.num_kv_heads % layout.ways("heads") == 0,
        f"The model's {model.num_kv_heads} KV heads cannot be cut {layout.ways('heads')} ways. Set "
        "mesh.tensor to a divisor of that, or keep them whole with mesh.rules={'heads': None}.",
    )
    return layout


def check_mesh(count: int, sizes: Mapping[str, int | None], rules: Mapping[str, Any]) -> None:
    """Raises `UserError` for a mesh that no model could use on `count` devices."""
    given = {axis: size for axis, size in sizes.items() if size}
    left, remainder = divmod(count, math.prod(given.values()))
    require(
        not remainder and (left == 1 or len(given) < len(MESH_AXES)),
        f"The mesh {given} does not divide the {count} device(s). data x fsdp x tensor must equal "
        "their number; leave an axis unset to have it filled in.",
    )
    _checked_rules(rules)


def _arranged(devices: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    try:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    except (AssertionError, NotImplementedError, ValueError):
        # JAX arranges only rectangular sets of TPU chips, and `driver.devices` can leave another shape.
        return np.array(devices).reshape(shape)


def _checked_rules(changes: Mapping[str, Any]) -> tuple[tuple[str, tuple[str, ...]], ...]:
    rules = dict(DEFAULT_RULES)
    for axis, target in changes.items():
        require(axis in rules, f"mesh.rules has the axis {axis!r}. The logical axes are {', '.join(rules)}.")
        names = () if target is None else target
        rules[axis] = tuple(names) if isinstance(names, list | tuple) else (names,)
        require(
            all(name in MESH_AXES for name in rules[axis]),
            f"mesh.rules maps {axis!r} to {target!r}. Use None, or any of {', '.join(MESH_AXES)}.",
        )
    for first in ("embed", "compute_embed", "slots", "tokens"):
        for second in ("heads", "mlp", "vocab"):
            both = rules[first] + rules[second]
            require(
                len(set(both)) == len(both),
                f"mesh.rules uses one mesh axis twice in {first!r} and {second!r}, which meet in one array.",
            )
    return tuple(rules.items())
