"""Running a miniature in one process: watching its modules, and comparing with plain Transformers."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from meshwright.kernels.choose import choose_kernels
from meshwright.models.language.balancing import Balancing
from meshwright.models.language.head import Head
from meshwright.models.language.request import Request
from meshwright.models.language.stream import Stream
from meshwright.models.provider import Stage
from meshwright.models.transformers.assemble import assemble
from meshwright.models.transformers.miniature import Miniature, fill_with
from meshwright.models.transformers.recipe import Recipe
from meshwright.models.transformers.stages import keep_blocks
from meshwright.parallel.context import TokenShare, share_tokens
from meshwright.runtime.mesh import Axis, Mesh
from meshwright.runtime.private import map_tensors, tensors_in

CPU = torch.device("cpu")
TOLERANCE = 1e-4
_SEEDS = 3


class Seen(NamedTuple):
    """One call of a module. The tensors are copies, since models change theirs in place."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


@contextlib.contextmanager
def trying() -> Iterator[None]:
    """Run on the CPU, and leave no trace in the generators or the log."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    on_cpu = (
        contextlib.nullcontext() if torch.get_default_device() == CPU else CPU
    )  # It slows every operator.
    try:
        with on_cpu, torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        logger.setLevel(level)


def reason_of(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return text if " " in text else f"{type(error).__name__} {text}".strip()


def watch(model: nn.Module, run: Callable[[], Any]) -> dict[str, Seen]:
    """The first call of each module, by name, in the order in which the calls ended."""
    begun, seen = dict[str, Any](), dict[str, Seen]()

    def hook(name: str, module: nn.Module, stack: contextlib.ExitStack) -> None:
        def before(_: nn.Module, *arguments: Any) -> None:
            begun.setdefault(name, map_tensors(torch.clone, arguments))

        def after(_: nn.Module, inputs: Any, output: Any) -> None:
            seen.setdefault(name, Seen(begun[name][0], begun[name][1], map_tensors(torch.clone, output)))

        stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
        stack.enter_context(module.register_forward_hook(after))

    with contextlib.ExitStack() as stack:
        for name, module in list(model.named_modules())[1:]:
            hook(name, module, stack)
        run()
    return seen


def is_close(found: Any, expected: Any, tolerance: float = TOLERANCE) -> bool:
    """Whether the first tensors of two outputs agree."""
    (a, *_), (b, *_) = tensors_in(found), tensors_in(expected)
    return a.shape == b.shape and bool((a - b).norm() <= tolerance * b.norm())


def fit_head(model: Any, recipe: Recipe) -> tuple[float, float | None] | None:
    """The scale and the soft cap between the output layer and the logits, or None if there is more.

    `model` is on the meta device, and is used up. Its blocks are skipped and its output layer returns a ramp.
    """
    layer = model.get_output_embeddings()
    if type(layer) is not nn.Linear or not recipe.stack:
        return None
    ramp = torch.cat([torch.tensor([2.0**-10, 2.0**20]), torch.linspace(-90, 90, layer.out_features - 2)])
    vars(layer)["forward"] = lambda hidden: ramp.expand(*hidden.shape[:-1], -1).clone()
    try:
        stack = model.get_submodule(recipe.stack)
        keep_blocks(model, recipe, range(len(stack), len(stack)))
        fill_with(model, lambda _, meta: torch.zeros((), dtype=meta.dtype).expand(meta.shape))
        logits = model(input_ids=torch.full((1, 3), 0), use_cache=False, return_dict=True).logits[0, 0]
    except Exception:  # Its loop needs more of its blocks than their first output.
        return None
    scale = float(logits[0] / ramp[0])
    cap = float(logits[1]) if logits[1] < scale * ramp[1] / 2 else None
    fitted = ramp * scale if cap is None else (ramp * scale / cap).tanh() * cap
    return (scale, cap) if logits.shape == ramp.shape and torch.allclose(logits, fitted, 1e-5, 1e-6) else None


def build(miniature: Miniature, recipe: Recipe, stage: Stage = Stage(), layers: range | None = None) -> Any:  # noqa: B008
    model = miniature.copy(recipe.attention)
    layer = model.get_output_embeddings()
    head = Head(miniature.vocab_size, choose_kernels(CPU, torch.float32), Mesh(), loss_parallel=True)
    if recipe.chunks_loss:
        head = replace(head, vocab_size=layer.out_features, scale=recipe.logit_scale, cap=recipe.logit_cap)
    assemble(model, recipe, head, Balancing(), stage, layers).uses_dropout = miniature.trains
    return model.train()


def run_stages(
    stages: Sequence[Any], rows: dict[str, np.ndarray], divide: Callable[..., TokenShare] = share_tokens
) -> Tensor:
    """The logits of the real tokens."""
    inputs = [rows["input_ids"], rows["position_ids"], rows["attention_mask"], None]
    stream = Stream(inputs, np.iinfo(np.int64).max, Mesh(), CPU, divide)
    output: Any = ()
    for stage in stages:
        output = stage(*output, stream=stream, **rows, request=Request(("logits",)))
    return stream.from_rows(output["logits"])


def agrees(miniature: Miniature, model: Any, divide: Callable[..., TokenShare] = share_tokens) -> bool:
    """Whether the model gives each document what plain Transformers gives it alone.

    Rounding can flip a router's choice, so other documents are tried. A real fault fails on all.
    """
    packed = model.recipe.way != "rows"
    return any(
        is_close(run_stages([model], miniature.rows(seed, packed), divide), miniature.logits(seed))
        for seed in range(_SEEDS if model.recipe.routers else 1)
    )


def as_two_cp_ranks(lengths: np.ndarray, _: Axis, multiple: int) -> TokenShare:
    """The shares of two cp ranks one after the other, so that one process computes both."""
    one, two = (share_tokens(lengths, Axis("cp", rank, 2), multiple) for rank in range(2))
    assert one.keys is not None and two.keys is not None
    # Real tokens must come first, so the first rank's padding repeats a token.
    tokens = np.concatenate([np.pad(one.tokens, (0, one.size - len(one.tokens))), two.tokens])
    q, k = (
        np.append(a, a[-1] + b[1:]) for a, b in ((one.q_bounds, two.q_bounds), (one.k_bounds, two.k_bounds))
    )
    return TokenShare(2 * one.size, tokens, q, k, np.concatenate([one.keys, two.keys]), one.places)
