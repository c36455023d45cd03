"""The device behind `standin.py`: torch's spare backend, under the name "sim", with kernels written in Python.

Its tensors are ordinary `torch.Tensor` objects whose memory happens to be on the host, so parameters, views, tied
weights and `data_ptr` behave as on a GPU. Each kernel checks its inputs' devices, looks at the same memory as CPU
tensors, and runs the CPU's kernel. This relies on private parts of torch, and is written for the version that CI pins.
"""

import ctypes
import functools
import os
import sys
import sysconfig
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "sim"
aten = torch.ops.aten

read_counters: list[Counter] = []  # each read back to the host is added to all of these
_generator = torch.Generator()  # the device's own, as a GPU has
_libraries = []  # a registration lasts as long as its Library object

# These only change sizes, strides or storage, so the CPU's kernel works on any device's tensor.
_METADATA_OPS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_METADATA_OPS |= {"set_.source_Storage", "set_.source_Storage_storage_offset"}
# Torch would break these into many calls, or look for a vendor's kernel.
_COMPOSITE_OPS = ("_foreach_", "convolution", "clone", "copy_", "_to_copy", "native_group_norm", "embedding")
_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # indices may be on the host

# The commonest entries of CUDA's autocast lists.
_AUTOCAST_TO_HALF = """linear matmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d.input scaled_dot_product_attention""".split()  # noqa: SIM905
_AUTOCAST_TO_FLOAT = """softmax.int log_softmax.int layer_norm group_norm nll_loss nll_loss2d mse_loss l1_loss kl_div
    smooth_l1_loss huber_loss binary_cross_entropy_with_logits cosine_similarity exp log rsqrt pow.Tensor_Scalar
    softplus logsumexp cumsum sum sum.dim_IntList""".split()  # noqa: SIM905


class _DeviceModule:
    """`torch.sim`, the counterpart of `torch.cuda`."""

    def __init__(self):
        self._pid = os.getpid()

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return os.getpid() != self._pid

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def set_device(self, device):
        pass

    def device(self, device):
        return nullcontext()

    def empty_cache(self):
        pass

    def max_memory_allocated(self, device=None):
        return 0

    def synchronize(self, device=None):
        _count_read()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def is_bf16_supported(self, including_emulation=True):
        return True

    def manual_seed(self, seed):
        _generator.manual_seed(int(seed))

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)


def register():
    """Add the device to this process. It cannot be removed again."""
    if _libraries:
        return
    _setup_privateuseone_for_python_backend(NAME, backend_module=_DeviceModule())
    torch.autograd.set_multithreading_enabled(False)  # a backend written in Python has no autograd thread
    kernels, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, everything])

    special = {"resize_": _resize, "set_.source_Tensor": _set_tensor}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "aten" or _has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if name in special:
            kernels.impl(name, special[name], "PrivateUse1")
        elif name in _METADATA_OPS:
            kernels.impl(name, functools.partial(_change_metadata, name), "PrivateUse1")
        elif _has_kernel(qualified, "CPU") or name.startswith(_COMPOSITE_OPS):
            kernels.impl(name, functools.partial(_run_on_host, name), "PrivateUse1")

    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _AUTOCAST_TO_HALF + _AUTOCAST_TO_FLOAT:
        kernels.impl(name, functools.partial(_autocast, name), "AutocastPrivateUse1")

    # So that `module.to(device)` keeps its Parameter objects, and with them tied weights.
    kernels.impl("_has_compatible_shallow_copy_type", _can_share_data, "PrivateUse1")
    _replace_allocator_calls()


def _replace_allocator_calls():
    """These would need an allocator written in C++. `copy.deepcopy` clones storages, and unpickling moves them."""
    clone, move = torch.UntypedStorage.clone, torch.UntypedStorage.to

    def cloned(storage):
        return _copy_storage(storage, storage.device) if storage.device.type == NAME else clone(storage)

    def moved(storage, *, device, non_blocking=False):
        device = torch.device(device)
        return _copy_storage(storage, device) if device.type == NAME else move(storage, device=device)

    torch.UntypedStorage.clone, torch.UntypedStorage.to = cloned, moved
    torch.accelerator.synchronize = torch.sim.synchronize
    torch.accelerator.empty_cache = torch.sim.empty_cache
    torch.accelerator.max_memory_allocated = torch.sim.max_memory_allocated


def _has_kernel(qualified_name, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, key)


@functools.cache
def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    return value


# The same memory, seen from either side.

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_EXTENSION_DEVICE = 12


def _as_device_tensor(host, index):
    """DLPack hands memory over without a copy. Its header names the device, right after the data pointer."""
    capsule = torch._C._to_dlpack(host.resolve_conj().resolve_neg())
    header = _capsule_pointer(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(header + ctypes.sizeof(ctypes.c_void_p))[:] = _DLPACK_EXTENSION_DEVICE, index
    return torch._C._from_dlpack(capsule)


def _host_storage(storage):
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())


def _as_host_tensor(tensor):
    """Valid only while `tensor` lives."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")  # an `out=` argument may have to grow
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    host.set_(_host_storage(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def _copy_storage(storage, device):
    data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(_host_storage(storage).clone())
    return _as_device_tensor(data, device.index or 0).untyped_storage()


# Kernels.


def _change_metadata(name, *args, **kwargs):
    return _operator(name).redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)


def _can_share_data(tensor, source):
    return tensor.layout == source.layout and not tensor.is_meta and not source.is_meta


def _set_tensor(tensor, source):
    return tensor.set_(source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size) and memory_format is None:
        return tensor
    host = _as_host_tensor(tensor).clone().resize_(size, memory_format=memory_format)
    return _set_tensor(tensor, _as_device_tensor(host, tensor.device.index))


def _run_on_host(name, *args, **kwargs):
    if torch.sim._is_in_bad_fork():
        raise RuntimeError(f"Cannot use the '{NAME}' device in a forked subprocess, such as a loader worker")
    operator, family = _operator(name), name.partition(".")[0]
    inputs = {}  # by the id of its host tensor: (that host tensor, the device tensor)

    def to_host(tensor):
        if tensor.device.type != NAME:
            return tensor
        host = _as_host_tensor(tensor)
        inputs[id(host)] = host, tensor
        return host

    host_args, host_kwargs = _map_tensors(to_host, args), _map_tensors(to_host, kwargs)
    host_args = _with_numbers_as_tensors(operator, family, host_args)
    devices = {tensor.device for _, tensor in inputs.values()}
    if family not in _COPIES:
        _refuse_mixed_devices(operator, family, args, kwargs, devices)
    target = args[0].device if family == "copy_" else kwargs.get("device") or next(iter(devices))
    if target.type == NAME and "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    if family == "_to_copy":
        host_kwargs.update(non_blocking=False, pin_memory=False)
    if devices and (target.type == "cpu" or _needs_values_on_host(operator, family, args, kwargs)):
        _count_read()

    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    if is_random and kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    with _device_generator() if is_random else nullcontext():
        result = operator(*host_args, **host_kwargs)

    for host, tensor in inputs.values():
        if host.shape != tensor.shape:  # an `out=` argument was resized
            _set_tensor(tensor, _as_device_tensor(host.clone(), tensor.device.index))
    if target.type != NAME:
        return result
    return _map_tensors(
        lambda host: inputs[id(host)][1] if id(host) in inputs else _as_device_tensor(host, target.index or 0), result
    )


def _with_numbers_as_tensors(operator, family, args):
    """In `x | 1` torch wraps the 1 in a tensor, which reaches a Python kernel as a number again."""
    if torch._C._should_allow_numbers_as_tensors(family):
        return args
    args = list(args)
    for index, (value, argument) in enumerate(zip(args, operator._schema.arguments, strict=False)):
        if isinstance(value, int | float | complex) and str(argument.type) in ("Tensor", "Optional[Tensor]"):
            other = next(tensor for tensor in args if isinstance(tensor, torch.Tensor))
            args[index] = torch.tensor(value, dtype=torch.result_type(other, value), device="cpu")
    return args


def _refuse_mixed_devices(operator, family, args, kwargs, devices):
    """CUDA's rule: beside device tensors, a host tensor may only be an index, or a scalar that is not written to."""
    found = set(devices)
    named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    for argument in operator._schema.arguments:
        if family in _INDEXING and argument.name == "indices":
            continue
        tensors = []
        _map_tensors(tensors.append, named.get(argument.name))
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        takes_scalars = not is_written and family not in ("cat", "stack") and not family.startswith("_fused_")
        found |= {tensor.device for tensor in tensors if tensor.ndim or not takes_scalars}
    if len(found) > 1:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{' and '.join(sorted(map(str, found)))}, in {operator}"
        )


def _needs_values_on_host(operator, family, args, kwargs):
    """Whether a GPU would make the host wait: for a Python number, or for a shape that depends on the values."""
    if family in _INDEXING:
        masks = [i for i in args[1] if i is not None and i.dtype in (torch.bool, torch.uint8) and not i.is_cpu]
        is_masked_fill = family != "index" and len(args[1]) == 1 and args[2].is_cpu
        return bool(masks) and not is_masked_fill
    if family == "repeat_interleave":
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


@contextmanager
def _device_generator():
    host_state = torch.default_generator.get_state()
    torch.default_generator.set_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host_state)


def _autocast(name, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if name in _AUTOCAST_TO_HALF else torch.float32

    def cast(tensor):
        eligible = tensor.device.type == NAME and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        return _operator(name)(*_map_tensors(cast, args), **_map_tensors(cast, kwargs))


_NOT_CALLERS = (str(Path(torch.__file__).parent) + "/", __file__)
_ROOTS = (sysconfig.get_path("purelib") + "/", str(Path(__file__).parents[2]) + "/")


def _count_read():
    """Charged to the innermost line outside torch, as in "accel_trainer/means.py:40"."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    path = frame.f_code.co_filename.removeprefix(_ROOTS[0]).removeprefix(_ROOTS[1])
    for counter in read_counters:
        counter[f"{path}:{frame.f_lineno}"] += 1
