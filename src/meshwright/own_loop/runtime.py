"""The runtime of a hand-written loop, with methods to wrap, clip, sample, save and load."""

import atexit
import math
from collections.abc import Sized
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from meshwright.checkpoint import folders
from meshwright.checkpoint.folders import MANIFEST
from meshwright.checkpoint.retention import prune
from meshwright.checkpoint.store import find_checkpoint, newest_intact
from meshwright.config import DistributedConfig
from meshwright.config.load import ConfigLike, as_config
from meshwright.config.paths import expanded
from meshwright.errors import InputError
from meshwright.optim.norm import sum_of_squares
from meshwright.own_loop.sampler import Sampler
from meshwright.own_loop.state import read_state, shard_of, write_state
from meshwright.own_loop.wrap import Recompute, Strategy, Wrap, wrap_model
from meshwright.runtime.session import Runtime, start_runtime

Module = TypeVar("Module", bound=nn.Module)


class LoopRuntime(Runtime):
    """The runtime that `setup_distributed` returns. Every rank makes the same calls on it."""

    def wrap_model(
        self,
        model: Module,
        *,
        strategy: Strategy | None = None,
        param_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype | None = None,
        wrap: Wrap = "auto",
        recompute: Recompute = "none",
        cpu_offload: bool = False,
    ) -> Module:
        """Shard `model` in place, with the main rank's weights, and return it. Make the optimizer after.

        What is None comes from `[distributed]`. `wrap` chooses the blocks: repeated modules (`auto`),
        classes, name patterns, or a least number of parameters.
        """
        reduce_dtype = reduce_dtype or getattr(torch, self.layout.reduce_dtype)
        wrap_model(
            model, self, strategy, param_dtype or self.dtype, reduce_dtype, wrap, recompute, cpu_offload
        )
        return model

    def clip_grad_norm(self, model: nn.Module, max_norm: float) -> float:
        """Scale the gradients down to `max_norm`, and return the norm that they had, over all ranks."""
        if not max_norm > 0:
            raise InputError(f"max_norm={max_norm} must be above 0; use math.inf to only measure the norm.")
        shards = [shard_of(name, p.grad, self) for name, p in model.named_parameters() if p.grad is not None]
        squares = sum_of_squares((shard.local for shard in shards if shard.owner), self.device)
        norm = math.sqrt(self.all_reduce(squares, "sum"))
        if max_norm < norm < math.inf:
            for shard in shards:
                shard.local.mul_(max_norm / (norm + 1e-6))
        return norm

    def sampler(
        self,
        dataset: Sized,
        global_batch_size: int,
        steps: int,
        *,
        start: int = 0,
        seed: int = 0,
        shuffle: bool = True,
    ) -> Sampler:
        """A `batch_sampler`: this rank's share of steps `start + 1` to `steps`, in the trainer's order."""
        return Sampler(len(dataset), global_batch_size, steps, start, seed, shuffle, self.mesh.dp)

    def save_checkpoint(
        self,
        run_dir: str | Path,
        step: int,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        state: dict[str, Any] | None = None,
        keep: int | None = None,
    ) -> Path:
        """Write `run_dir/checkpoints/step-N` with the main rank's `state`, and `keep` only the newest."""
        if step < 0 or (keep is not None and keep < 1):
            raise InputError(f"step={step} must be 0 or more, and keep={keep} 1 or more.")
        run_dir = expanded(run_dir)
        folder = folders.checkpoint_folder(run_dir, step)
        write_state(folder, model, optimizer, {**(state or {}), "step": step}, self)
        if keep is not None and self.is_main_process:
            prune(run_dir, step, keep)
        self.barrier()
        return folder

    def load_checkpoint(
        self, path: str | Path, model: nn.Module, optimizer: Optimizer | None = None
    ) -> dict[str, Any] | None:
        """Load a checkpoint, or a run's newest intact one. Return its `state` and `step`, or None if none."""
        path = expanded(path)
        load = find_checkpoint if (path / MANIFEST).exists() else newest_intact
        # List before loading, so that a checkpoint which a live run saves meanwhile is not set aside.
        earlier = folders.list_checkpoints(path) if self.is_main_process else []
        if (checkpoint := load(path, self)) is None:
            return None
        with self.raise_on_all_ranks():
            state = read_state(checkpoint, model, optimizer, self)
            for step, folder in earlier:
                if step > checkpoint.step:  # It is damaged, and in the way of saving that step again.
                    folders.set_aside(folder)
        checkpoint.release()
        return state


def setup_distributed(config: ConfigLike | DistributedConfig = None) -> LoopRuntime:
    """Join the ranks that torchrun or Slurm started, or run alone. Only `[distributed]` is read."""
    started = start_runtime(config if isinstance(config, DistributedConfig) else as_config(config))
    runtime = LoopRuntime(**vars(started))
    atexit.register(runtime.close)
    return runtime
