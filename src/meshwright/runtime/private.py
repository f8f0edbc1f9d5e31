"""Every use of torch's private API, so that a new torch release is checked in one place."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._guards import active_fake_mode as active_fake_mode
from torch._subclasses import fake_tensor as fake_tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

is_view = torch.Tensor._is_view
foreach_mul_, foreach_add_, foreach_copy_ = torch._foreach_mul_, torch._foreach_add_, torch._foreach_copy_
cpu_flash_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own shard without the autograd node of `to_local`; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def forget_meshes() -> None:
    """Clear DTensor's cache of meshes, or a later mesh of the same ranks would get destroyed groups."""
    from torch.distributed.tensor import debug

    debug._clear_sharding_prop_cache()


@contextmanager
def replaced_parameters(
    modules: Iterable[torch.nn.Module], change: Callable[[torch.Tensor], Any]
) -> Iterator[None]:
    """During the block, replace each of the modules' parameters by `change` of it. Ties stay tied."""
    slots = [(m._parameters, name, p) for m in modules for name, p in m._parameters.items() if p is not None]
    changed = {weight: change(weight) for weight in dict.fromkeys(weight for _, _, weight in slots)}
    for held, name, weight in slots:
        held[name] = changed[weight]
    try:
        yield
    finally:
        for held, name, weight in slots:
            held[name] = weight


def onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` by oneDNN, which plain float32 products never reach."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def onednn_weight_gradient(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """`grad.T @ x` by oneDNN."""
    like = x.new_empty(grad.shape[1], x.shape[1])
    return torch.ops.aten.mkldnn_linear_backward_weights(grad.to_mkldnn(), x.to_mkldnn(), like, False)[0]


def flash_forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *where: Any) -> tuple[Any, Any]:
    """`varlen_attn` and its log-sum-exp. `where` is the three fields of the spans, and the window."""
    from torch.nn.attention import varlen

    q_bounds, k_bounds, longest, reach = where
    return varlen._varlen_attn(q, k, v, q_bounds, k_bounds, longest, longest, True, None, list(reach))[:2]


def flash_backward(grad: torch.Tensor, saved: list[torch.Tensor], *where: Any) -> Any:
    from torch.nn.attention import varlen

    q_bounds, k_bounds, longest, reach = where
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=grad.device)
    return varlen._varlen_attn_backward(
        grad, *saved, q_bounds, k_bounds, longest, longest, True, no_dropout, None, list(reach)
    )


# torch's functional collectives. Each returns at once, with a tensor that `wait_for` makes readable.
_collectives = torch.ops._c10d_functional
COLLECTIVE_OPERATORS = (
    "all_reduce",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
    "all_to_all_single",
    "wait_tensor",
)


def all_reduce(x: torch.Tensor, group: Any) -> torch.Tensor:
    return _collectives.all_reduce(x, "sum", group.group_name)


def all_gather(x: torch.Tensor, group: Any) -> torch.Tensor:
    return _collectives.all_gather_into_tensor(x, group.size(), group.group_name)


def reduce_scatter(x: torch.Tensor, group: Any) -> torch.Tensor:
    return _collectives.reduce_scatter_tensor(x, "sum", group.size(), group.group_name)


def all_to_all(x: torch.Tensor, group: Any, send: list[int], receive: list[int]) -> torch.Tensor:
    return _collectives.all_to_all_single(x, receive, send, group.group_name)


def wait_for(started: torch.Tensor) -> torch.Tensor:
    return _collectives.wait_tensor(started)


def mark_rows_dynamic(tree: Any, dim: int = 0) -> None:
    """Have `torch.compile` expect a dim of these tensors to vary, instead of compiling again when it does."""
    for tensor in tensors_in(tree):
        if tensor.ndim > dim:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


def allow_graphs(count: int) -> None:
    """Past its limit of graphs for one function, `torch.compile` runs that function uncompiled."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)


def reduce_unused_weights(unit: Any) -> None:
    """Have this FSDP unit reduce zeros for a weight that got no gradient.

    By default it leaves that weight out, so ranks that use different weights silently mix them up.
    """
    has_setter = hasattr(unit, "set_reduce_scatter_unused_params")  # torch 2.11 has none.
    if has_setter:
        unit.set_reduce_scatter_unused_params(True)
    for group in _fsdp_groups(unit):
        _accumulate_zeros(group)
        if not has_setter:
            _reduce_zeros(group)


def note_used_weights(unit: Any, used: set[torch.Tensor]) -> None:
    """Have this FSDP unit add to `used` each weight that gets a gradient on this rank, and not just zeros."""

    def patch(group: Any, original: Callable[..., None]) -> None:
        def post_backward(*args: Any) -> None:
            for weight in group.fsdp_params:
                if getattr(getattr(weight, "_unsharded_param", None), "grad", None) is not None:
                    used.add(weight.sharded_param)
            original(*args)

        group.post_backward = post_backward

    for group in _fsdp_groups(unit):
        patch(group, group.post_backward)


def _fsdp_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11 has at most one.


def _reduce_zeros(group: Any) -> None:
    original = group.post_backward

    def post_backward(*args: Any) -> None:
        for weight in group.fsdp_params if group.reduce_grads else ():
            gathered = getattr(weight, "_unsharded_param", None)
            if gathered is None or not gathered.requires_grad:
                continue
            if gathered.grad is None and weight.unsharded_accumulated_grad is None:
                gathered.grad = torch.zeros_like(gathered)
        original(*args)

    group.post_backward = post_backward


def _accumulate_zeros(group: Any) -> None:
    """While FSDP puts off a reduction it keeps gradients in the reduce dtype, but gives an unused weight
    zeros in the compute dtype, and then refuses the mix. Make it keep zeros for such a weight too."""

    def patch(weight: Any, original: Callable[[], None]) -> None:
        def to_accumulated() -> None:
            gathered = getattr(weight, "_unsharded_param", None)
            if gathered is None:
                return
            original()
            is_cast = gathered.requires_grad and weight.reduce_dtype not in (None, gathered.dtype)
            if is_cast and weight.unsharded_accumulated_grad is None:
                weight.unsharded_accumulated_grad = gathered.new_zeros(
                    gathered.shape, dtype=weight.reduce_dtype
                )

        weight.to_accumulated_grad_if_needed = to_accumulated

    for weight in group.fsdp_params:
        patch(weight, weight.to_accumulated_grad_if_needed)


def scale_or_skip(optimizer: Any, divisor: torch.Tensor, skips: torch.Tensor) -> None:
    """Have a fused optimizer divide the gradients as it reads them, or skip, as `GradScaler` does."""
    optimizer.grad_scale, optimizer.found_inf = divisor, skips


def init_fake_process_group(rank: int, world_size: int) -> None:
    """A default group whose collectives do nothing, and which accept fake tensors."""
    import torch.distributed._tools.fake_collectives
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())


def process_groups() -> list[torch.distributed.ProcessGroup]:
    """Every group that this process is in, whoever made it."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def nccl_backend(group: torch.distributed.ProcessGroup) -> Any:
    """The group's `ProcessGroupNCCL`, or None."""
    cuda = torch.device("cuda")
    backend = group._get_backend(cuda) if cuda in group._device_types else None
    return backend if type(backend).__name__ == "ProcessGroupNCCL" else None


def collectives_queued(group: torch.distributed.ProcessGroup) -> int:
    """How many collectives the group has queued. Backends other than NCCL and gloo raise `RuntimeError`."""
    return group._get_sequence_number_for_group()  # type: ignore[attr-defined]


def flight_status(backend: str) -> bytes:
    """The counters of the flight recorder of `nccl` or `gloo`, as JSON. This makes no call to the device."""
    name = "_dump_nccl_trace_json" if backend == "nccl" else "_dump_fr_trace_json"
    return getattr(torch._C._distributed_c10d, name)(includeCollectives=False)


def nccl_flight_record() -> bytes:
    """The whole record, in the format that `torchfrtrace` reads."""
    return torch._C._distributed_c10d._dump_nccl_trace()  # type: ignore[attr-defined]


def abort_process_groups() -> None:
    """Destroy all groups without waiting for their collectives or for the other ranks."""
    torch.distributed.distributed_c10d._abort_process_group()


def greet_only_other_ranks(stage: Any) -> None:
    """Before its first step a pipeline stage sends to its neighbours, to open the connections. In a V-shaped
    schedule one is on the same rank, and torch 2.11's gloo cannot send there."""
    original = stage._get_init_p2p_neighbors_ops
    stage._get_init_p2p_neighbors_ops = lambda: [op for op in original() if op.group_peer != stage.group_rank]


@functools.cache
def mend_compiled_functions() -> None:
    """In torch 2.11 a compiled `autograd.Function` also returns its forward's intermediates. If the result is
    one of them, as after an in-place operator or a cast that changes nothing, its gradient is silently zero.
    torch 2.13 leaves such aliases out, with an option that 2.11 has but does not set."""
    if torch.__version__ >= "2.13":
        return
    from torch._dynamo.variables import higher_order_ops as tracing

    original: Any = tracing.speculate_subgraph_with_auto_output_flattening

    def speculate(*args: Any, **options: Any) -> Any:
        is_function = args[4:5] == (tracing.AutogradFunctionApplyVariable._HOP_NAME,)
        if is_function and options.get("allow_side_effects"):  # Only its forward allows them.
            options["filter_aliased_intermediates"] = True
        return original(*args, **options)

    tracing.speculate_subgraph_with_auto_output_flattening = speculate


def default_to_expandable_segments() -> None:
    """Let CUDA's allocator grow its segments, so that tensors of changing sizes do not fragment memory.

    An allocator that the user has set up, in the environment or in code, is left as it is.
    """
    names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
    if any(os.environ.get(name) for name in names) or torch.cuda.get_allocator_backend() != "native":
        return
    if not torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
