"""The attacks: ``(model, x, y) -> result``, each checked by one verifier."""
