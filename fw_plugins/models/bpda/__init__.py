"""Surrogate gradients for operations that hide the true one (BPDA, Athalye et al., 2018).

``rules`` and ``choices`` give each such operation a smooth form, and ``staircase`` and
``filters`` imitate steps that cannot be looked into. ``intercept`` applies them during a forward
pass, ``detect`` finds out which of them a model needs, and a ``guide`` is a model so relaxed.
"""
