"""The engine, and the searches that it runs."""
