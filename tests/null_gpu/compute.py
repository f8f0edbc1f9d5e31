"""Gives the null GPU's tensors their values.

Each operator first runs torch's real CUDA code, whose kernels do nothing. Its CPU kernel then runs on the
same memory. Collectives need no help, since the library moves their data.
"""

import contextlib
import os

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.null_gpu import control
from tests.null_gpu.references import REFERENCES

_WITHOUT_VALUES = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_"),
    *("record_stream", "is_pinned", "_pin_memory", "_unsafe_view", "is_same_size", "_fused_sdp_choice"),
}
_VIEWS_THAT_MAY_COPY = {"contiguous", "reshape", "to", "flatten", "pin_memory"}


def install():
    """Called in every process as it imports torch."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    if os.environ.get("NULL_GPU_COMPUTES") == "0":
        return
    # Triton's kernels would compute nothing, so the graphs that Inductor would get are run as they are.
    compile_for_real = torch.compile
    torch.compile = lambda *args, options=None, **kwargs: compile_for_real(
        *args, **{"backend": "aot_eager", **kwargs}
    )
    # torch turns dispatch modes off while it prints a tensor.
    show = torch.Tensor.__repr__
    torch.Tensor.__repr__ = lambda self, **options: show(
        self.detach().cpu() if type(self) is torch.Tensor and self.is_cuda else self, **options
    )
    _Computing().__enter__()


class _Computing(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    @classmethod
    def _should_skip_dynamo(cls):  # Importing Dynamo here would happen in the middle of `import torch`.
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if set(types) - {torch.Tensor, torch.nn.Parameter, FakeTensor}:
            return NotImplemented  # A subclass, such as DTensor, comes back with its plain tensors.
        name, inputs = operator.__name__.partition(".")[0], tree_leaves((args, kwargs))
        if FakeTensor in types or not _needs_values(operator, name, inputs):
            return operator(*args, **kwargs)
        with _seeded_like_the_device(operator, kwargs):
            with control.rehearsing():
                result = operator(*args, **kwargs)
            values = _on_cpu(operator, name, *tree_map(_host_view, (args, kwargs)))
        if not isinstance(result, torch.Tensor | tuple | list | None):
            return values
        if torch.Tag.dynamic_output_shape in operator.tags:
            result = tree_map(lambda tensor, value: tensor.new_empty(value.shape), result, values)
        for tensor, value in zip(tree_leaves(result), tree_leaves(values), strict=False):
            if tensor is not None and value is not None and not any(tensor is given for given in inputs):
                _host_view(tensor).copy_(value)
        return result


def _needs_values(operator, name, inputs):
    devices = {getattr(value, "device", value).type for value in inputs if _has_device(value)}
    is_view = operator.is_view and name not in _VIEWS_THAT_MAY_COPY
    return (
        "cuda" in devices
        and "meta" not in devices
        and "c10d" not in operator.namespace
        and not (is_view or name in _WITHOUT_VALUES or torch.Tag.inplace_view in operator.tags)
        and not torch._guards.active_fake_mode()
    )


def _has_device(value):
    return isinstance(value, torch.Tensor | torch.device)


def _on_cpu(operator, name, args, kwargs):
    if name in REFERENCES:
        declared = operator._schema.arguments
        defaults = {argument.name: argument.default_value for argument in declared}
        given = dict(zip(defaults, args, strict=False)) | kwargs
        return REFERENCES[name](**defaults | given)
    return operator(*args, **{key: value for key, value in kwargs.items() if key != "pin_memory"})


@contextlib.contextmanager
def _seeded_like_the_device(operator, kwargs):
    """The values follow the state of the device's generator, and leave the host's alone."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        yield
        return
    generator = kwargs.get("generator") or torch.cuda.default_generators[torch.cuda.current_device()]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**63)
        yield


def _host_view(value):
    """A CUDA tensor as a CPU tensor over the same memory, and a CUDA device or generator as the host's."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    assert storage.nbytes(), "A kernel reads a tensor whose storage was freed."
    same = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    return view.set_(same, value.storage_offset(), value.shape, value.stride())
