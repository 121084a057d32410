"""Attacks on classifiers: ``(model, x, y) -> result``, each checked by one verifier."""
