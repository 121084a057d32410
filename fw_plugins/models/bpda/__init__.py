"""Surrogate gradients for operations that hide the true one (BPDA, Athalye et al., 2018).

``rules`` and ``choices`` give each such operation a smooth form, and ``stand_ins`` imitates steps
that run outside torch. ``intercept`` applies them during a forward pass, and ``detect`` finds out
which of them a model needs.
"""
