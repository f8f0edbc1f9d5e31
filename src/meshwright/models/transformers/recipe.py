"""How a Transformers model is run. `discover.py` works it out, and `assemble.py` applies it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Way = Literal["stream", "packed rows", "rows"]
"""One flat stream through meshwright's attention; or the model's own attention, with or without packing."""


class Router(NamedTuple):
    module: str
    output: int
    """Which of the tensors that the module returns has a score for each expert."""
    gives_logits: bool
    experts: str | None
    """The module that is told the choices, if it goes through the experts interface."""
    bias: str | None
    """The tensor with which the family itself balances its experts."""


@dataclass(frozen=True)
class Recipe:
    """The defaults run any causal model, with FSDP alone."""

    way: Way = "rows"
    attention: str | None = None
    """Transformers' `attn_implementation`. None takes its default."""
    chunks_loss: bool = False
    """Whether the logits are the output layer's, with at most a scale and a cap."""
    logit_scale: float = 1
    logit_cap: float | None = None
    runs_experts: bool = False
    """Whether meshwright's function computes the experts."""
    stack: str = ""
    """The list of blocks."""
    block_outputs: int = 0
    """The length of the tuple that a block returns, or 0 if it returns a tensor."""
    mixers: tuple[str, ...] = ()
    """The modules that mix tokens outside attention, such as Mamba's. They run once for each document."""
    routers: tuple[Router, ...] = ()
    shared_states: tuple[tuple[str | int, int], ...] = ()
    """Each key under which a block leaves keys and values for later ones, and that block's index."""
    why_not_stream: str | None = None
    why_not_cp: str | None = None
    why_unknown: str | None = None
    """Set if the model could not be narrowed or run, so that nothing is known of it."""
    is_causal: bool = True
    ignores_padding: bool = True

    def block_of(self, name: str) -> int | None:
        """The index of the block that holds this module or tensor."""
        inside = name.removeprefix(f"{self.stack}.")
        return int(inside.partition(".")[0]) if inside != name else None
