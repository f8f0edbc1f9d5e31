"""What the trainer asks of a model. The built-in decoder answers through the same interface as a user's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from meshwright.config import DistributedConfig
from meshwright.config.batches import share
from meshwright.config.paths import expanded
from meshwright.errors import InputError
from meshwright.models.default_init import initialize_like
from meshwright.parallel.blocks import repeated_blocks
from meshwright.runtime.fit import check_fit
from meshwright.runtime.session import Runtime, alone_on_cpu
from meshwright.runtime.shards import Shard
from meshwright.weights.files import open_tensors
from meshwright.weights.load import fill, saved_shapes, tie, tied_names
from meshwright.weights.mappers import Chain, Mapper


@dataclass(frozen=True)
class Stage:
    """One stage of a pipeline. Without a pipeline the whole model is stage 0 of 1."""

    index: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    def share(self, layers: int) -> range:
        """This stage's range of a model's `layers`, which are divided as evenly as possible."""
        return share(layers, self.count, self.index)


class ModelProvider:
    """A provider builds a model for a layout. Only `build` is required.

    The trainer calls, in order: `check`; for each local stage `build`, `parallelize` and `blocks`; then,
    with storage allocated, `load`, and `initialize` for each tensor that was not loaded.
    """

    supports: Collection[str] = ()
    """Which of `tp`, `pp`, `cp` and `ep` the model implements. FSDP and HSDP need no code.
    Add `pp_split` if `build` follows `runtime.layout.pp_split`."""

    uses_every_weight = False
    """Whether every step gives every weight a gradient. If so, the ranks need not ask each other."""

    splits_backward = True
    """Whether zero-bubble schedules may put off the weights' gradients. torch cannot do that where one
    function of the weights feeds several layers."""

    def check(self, layout: DistributedConfig) -> None:
        """Raise an `InputError` if the model cannot be split so. Called before any rank starts."""
        for name in ("tp", "pp", "cp", "ep"):
            if (degree := getattr(layout, name)) > 1 and name not in self.supports:
                usable = ", ".join(
                    ["dp_shard", "dp_replicate", *(s for s in self.supports if s != "pp_split")]
                )
                raise InputError(
                    f"distributed.{name}={degree} is not supported by {self.describe()}; use {usable}."
                )
        if layout.pp > 1 and layout.pp_split is not None and "pp_split" not in self.supports:
            raise InputError(f"distributed.pp_split is not supported by {self.describe()}; leave it out.")

    def build(self, stage: Stage, runtime: Runtime) -> nn.Module:
        """One stage, called on the meta device, with each tensor under its name in the whole model.

        The first stage is called with the task's inputs. A later one gets the tensors that the stage before
        returned as its positional arguments, and the task's keyword inputs. Stages that use one name share
        that weight.
        """
        raise InputError(f"{type(self).__name__} must define build(stage, runtime).")

    def parallelize(self, module: nn.Module, runtime: Runtime) -> None:
        """Split a stage over `tp`, `cp` and `ep`, in place. Outputs must be equal on those ranks."""

    def blocks(self, module: nn.Module) -> list[nn.Module]:
        """The units of FSDP, recomputation and compilation. By default, the repeated modules."""
        return repeated_blocks(module)

    def load(self, shards: Sequence[Shard], runtime: Runtime) -> Collection[str]:
        """Fill the shards for which there are pretrained weights, and return their names."""
        return ()

    def load_safetensors(
        self,
        path: str | Path,
        shards: Sequence[Shard],
        *,
        new: Collection[str] = (),
        unused: Collection[str] = (),
    ) -> Collection[str]:
        """A helper for `load`. It fills the shards from a file or folder, and returns their names.

        After `mapper` the files must fit the model. They may lack what matches `new`, and add what
        matches `unused`.
        """
        path = expanded(path)
        files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
        if not files:
            raise InputError(f"{path} is neither a safetensors file nor a folder of them.")
        tensors = tie(str(path), (self.mapper() or Chain())(open_tensors(files)), tied_names(self._whole))
        return fill(shards, check_fit(str(path), tensors, saved_shapes(self._whole), new, unused))

    def initialize(self, shard: Shard, seed: int) -> None:
        """Fill `shard.local`, as `init_normal` does. A tensor that is left unset is an error.

        By default it is drawn as the `reset_parameters` of the module that holds it would.
        """
        initialize_like(self._whole.get_submodule(shard.name.rpartition(".")[0]), shard, seed)

    @cached_property
    def _whole(self) -> nn.Module:
        alone = alone_on_cpu()
        with torch.device("meta"):
            return self.build(Stage(), alone)

    def mapper(self) -> Mapper | None:
        """The mapper from the names in the model's files to its own. Export uses its inverse."""
        return None

    def prepare_inputs(self, inputs: Any, runtime: Runtime, earlier: Any = None) -> Any:
        """Called once for each micro-batch with the task's inputs. Returns those that the stages get.

        With the built-in data it is first called in the prefetch thread, with the micro-batch's rows on the
        host. What it returned there comes back as `earlier`, and holds unless the task changed the rows.
        """
        return inputs

    def end_pass(self, stages: Sequence[nn.Module]) -> None:
        """Called after the stages have run over a batch."""

    def count_step(self, stages: Sequence[nn.Module], runtime: Runtime) -> torch.Tensor | None:
        """Called on every rank after a step's backward. Returns numbers on the device, of one shape on all
        ranks, which travel with the step's totals and so need no read of their own."""
        return None

    def use_counts(
        self, counts: torch.Tensor, stages: Sequence[nn.Module], runtime: Runtime, applied: bool
    ) -> dict[str, float]:
        """Like `after_step`, with the sum over all ranks of `count_step`, in float64 on the host."""
        return {}

    def after_step(self, stages: Sequence[nn.Module], runtime: Runtime, applied: bool) -> dict[str, float]:
        """Called on every rank after each step; returns values to log. A skipped step is not `applied`."""
        return {}

    def describe(self) -> str:
        """A few words that name the model in the log."""
        return type(self).__name__

    def identity(self) -> dict[str, Any]:
        """JSON values that a resume must find unchanged, beyond names and shapes."""
        return {}

    def flops_per_token(self, seq_len: int) -> float | None:
        """The FLOPs of forward and backward, for MFU. None counts six for each parameter."""
        return None
