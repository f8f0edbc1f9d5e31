"""The `[log]` section."""

from meshwright.config.section import Positive, Section


class LogConfig(Section):
    """What is logged."""

    every: Positive = 1
    """Steps over which a task's metrics accumulate. The loss is logged at every step."""
