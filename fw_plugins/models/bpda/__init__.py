"""Surrogate gradients for operations that hide the true one (BPDA, Athalye et al., 2018)."""
