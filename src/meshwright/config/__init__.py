"""The typed job and the arithmetic of layouts and batches. Nothing here imports torch."""

from meshwright.config.data import DataConfig
from meshwright.config.distributed import DistributedConfig
from meshwright.config.job import Config
from meshwright.config.load import dump_config, load_config

__all__ = ["Config", "DataConfig", "DistributedConfig", "dump_config", "load_config"]
