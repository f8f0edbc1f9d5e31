"""The learning rate as a function of the step."""

import math

from meshwright.config.job import ScheduleConfig


def rate_factor(config: ScheduleConfig, step: int, total_steps: int) -> float:
    """The share of the peak rate at `step`, counted from 1. The last step runs at the end of the decay."""
    warmup, decay_start = config.warmup(total_steps), config.decay_start(total_steps)
    if step <= warmup:
        return step / warmup
    if config.name == "constant" or step <= decay_start:
        return 1.0
    progress = min((step - decay_start) / max(total_steps - decay_start, 1), 1.0)
    left = (1 + math.cos(math.pi * progress)) / 2 if config.name == "cosine" else 1 - progress
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * left
