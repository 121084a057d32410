"""Surrogate gradients for operations that hide the true one (BPDA, Athalye et al., 2018).

``rules`` and ``choices`` give each such operation a smooth form, and ``staircase`` and
``filters`` imitate steps that cannot be looked into. ``intercept`` applies them during a forward
pass, ``detect`` finds out which of them a model needs, and a ``guide`` is a model so relaxed.
``searches`` follow a guide, and ``stage`` spends them.
"""

import lazy_loader

# The door: __init__.pyi lists the names that lead into this room. Each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
