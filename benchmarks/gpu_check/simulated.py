"""An accelerator named "sim", which computes on the CPU, refuses mixed devices and counts.

Importing this registers the device for good, so only a process of its own may.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Module(backend_registration._DummyBackendModule):
    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device=)` shows as a copy
DEVICE = torch.device("sim", 0)
counts = Counter()
plans = set()  # what PyTorch files cuDNN's plans under: the sizes and strides of the operands
_READS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "is_nonzero", "_unique2"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Remote(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, held.shape, **layout, dtype=held.dtype, device=DEVICE
        )
        self.untyped_storage().held = held  # where `as_subclass` does not lose it
        return self

    def __deepcopy__(self, _):
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


class Simulation(TorchDispatchMode):
    """Also sees the calls that make a tensor from nothing."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


def _as_subclass(self, cls):
    """PyTorch would give back a `Remote`, and then refuse to change its class."""
    with torch._C._DisableTorchDispatch():
        return torch._C.TensorBase.as_subclass(self, cls)


Tensor.as_subclass = _as_subclass


def place(module):
    for submodule in module.modules():
        for name, weight in submodule._parameters.items():
            if weight is not None:
                submodule._parameters[name] = torch.nn.Parameter(Remote(weight.detach()), False)
        submodule._buffers.update(tree_map_only(Tensor, Remote, dict(submodule._buffers)))
    return module


def _is_remote(value):
    return isinstance(value, Tensor) and value.device.type == "sim"


def _held(tensor):
    return tensor.untyped_storage().held


def _dispatch(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    is_here = any(_is_remote(tensor) for tensor in tensors)
    stays = is_here if kwargs.get("device") is None else kwargs["device"].type == "sim"
    if not (is_here or stays):
        return function(*args, **kwargs)
    _count(function.overloadpacket.__name__, args, tensors, stays)
    counts["launches"] += not (function.is_view or "empty" in function.__name__)
    host_args, options = tree_map_only(_is_remote, _held, (args, kwargs))
    result = function(*host_args, **options | ({"device": "cpu"} if "device" in options else {}))
    if function._schema.is_mutable and result is host_args[0]:
        return args[0]
    return tree_map_only(Tensor, Remote, result) if stays else result


def _count(name, args, tensors, stays):
    local = [tensor for tensor in tensors if not _is_remote(tensor)]
    if name in ("_to_copy", "copy_"):
        arrives = stays if name == "_to_copy" else _is_remote(args[0])
        if arrives != _is_remote(tensors[-1]):
            counts["uploads" if arrives else "reads"] += 1
    elif name in _INDEXING and _is_remote(args[0]):
        counts["uploads"] += len(local)
        counts["reads"] += sum(index is not None and index.dtype == torch.bool for index in args[1])
    elif any(tensor.ndim for tensor in local):
        raise RuntimeError(f"{name} got tensors on two devices.")
    counts["reads"] += name in _READS


class Kernels(TorchFunctionMode):
    """Counts the calls with a mask that CUDA's memory-efficient kernel would not take as they are.

    Its rules are in PyTorch's aten/src/ATen/native/transformers/cuda/sdp_utils.cpp.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is Tensor.tolist:  # it would read memory that is not there
            return args[0].cpu().numpy().tolist()
        if function is torch.nn.functional.scaled_dot_product_attention:
            query, keys, values, mask, *_ = *args, kwargs.get("attn_mask")
            if _is_remote(query) and torch.backends.cuda.cudnn_sdp_enabled():
                operands = (tensor for tensor in (query, keys, values, mask) if tensor is not None)
                plan = tuple((tensor.shape, tensor.stride()) for tensor in operands)
                counts["cuDNN plans"] += plan not in plans
                plans.add(plan)
            if mask is not None and _is_remote(query):
                counts["masked attention"] += 1
                counts["slow attention"] += not (
                    all(
                        tensor.ndim == 4 and tensor.stride(3) == 1
                        for tensor in (query, keys, values, mask)
                    )
                    and query.shape[:2] == keys.shape[:2]
                    and mask.dtype == query.dtype
                    and mask.shape[3] % 16 == 0
                )
        return function(*args, **kwargs)
