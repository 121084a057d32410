"""Frank-Wolfe attacks, evaluation and adversarial training for PyTorch, torchattacks and ART."""

import lazy_loader

# The public names are listed in __init__.pyi. Each loads on first use, so that the command line's
# help does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
