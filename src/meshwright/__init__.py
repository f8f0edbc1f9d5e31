"""Distributed training for PyTorch that gives the same run in any layout.

Each name is imported when it is first used, so that `import meshwright` does not import torch.
"""

import logging

import lazy_loader

__version__ = "0.1.0"  # Not read from the metadata, which a source tree lacks.

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["__version__"]

# Transformers imports torchao if it is installed, which warns in every rank of things that no job uses.
logging.getLogger("torchao").addFilter(
    lambda r: not r.getMessage().startswith(("Failed to load", "Skipping import"))
)
logging.getLogger("torch.utils._pytree").addFilter(
    lambda r: "register_constant() on Enum" not in r.getMessage()
)
