"""Adversarial training with Frank-Wolfe attacks whose length adapts to the model."""

import lazy_loader

# The door: __init__.pyi lists the names that lead into this room. Each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
