"""Distributed training for PyTorch that gives the same run in any layout.

Each name is imported when it is first used, so that `import meshwright` does not import torch.
"""

import lazy_loader

__version__ = "0.1.0"  # Not read from the metadata, which a source tree lacks.

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["__version__"]
