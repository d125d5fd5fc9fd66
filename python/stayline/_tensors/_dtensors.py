"""DTensors, of which a shard holds, trains and heals only its own piece.

Importing PyTorch's module for them takes a second, which a program that has none is spared.
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Size, Tensor
from torch.distributed.device_mesh import DeviceMesh

from stayline.errors import BadArgumentError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# A mesh has process groups, and cannot travel. A peer's DTensor is put on the like of its mesh.
_meshes: weakref.WeakValueDictionary[str, DeviceMesh] = weakref.WeakValueDictionary()


def is_dtensor(tensor: Tensor) -> TypeGuard["DTensor"]:
    return hasattr(tensor, "_local_tensor")


def local_of(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def like(model: Tensor, local: Tensor) -> Tensor:
    """What is spread as `model` is, with `local` as this shard's piece."""
    if not is_dtensor(model):
        return local
    return model.from_local(
        local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def placements_of(tensor: "DTensor") -> list[list[Any]]:
    described: list[list[Any]] = []
    for placement in tensor.placements:
        fields = ("dim", "split_factor", "reduce_op")
        values = [getattr(placement, name) for name in fields if hasattr(placement, name)]
        described.append([type(placement).__name__, *values])
    return described


def take_apart(tensor: "DTensor") -> list[object]:
    mesh = tensor.device_mesh
    ranks, names = mesh.mesh.tolist(), list(mesh.mesh_dim_names or ())
    _meshes[str((ranks, names))] = mesh
    shape, stride = list(tensor.shape), list(tensor.stride())
    return [tensor._local_tensor, shape, stride, ranks, names, placements_of(tensor)]


def put_together(
    local: Tensor,
    shape: list[int],
    stride: list[int],
    ranks: list[Any],
    names: list[str],
    placements: list[list[Any]],
) -> Tensor:
    if (mesh := _meshes.get(str((ranks, names)))) is None:
        raise BadArgumentError(
            f"the state has a DTensor on the mesh {ranks} with the names {names}, and nothing that "
            "this replica has registered is on such a mesh"
        )
    return on_mesh(local, shape, stride, mesh, placements)


def on_mesh(
    local: Tensor,
    shape: Sequence[int],
    stride: Sequence[int],
    mesh: DeviceMesh,
    placements: list[list[Any]],
) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    kinds: dict[str, Any] = {kind.__name__: kind for kind in (Partial, Replicate, Shard)}
    kinds["_StridedShard"] = lambda dim, factor: _StridedShard(dim, split_factor=factor)
    spread = [kinds[kind](*values) for kind, *values in placements]
    whole = DTensor.from_local(local, mesh, spread, shape=Size(shape), stride=tuple(stride))
    # An offloaded piece stays on the host, whatever the mesh's device.
    whole._local_tensor = local
    return whole
