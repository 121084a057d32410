"""Labelled samples from any source, in the model's terms."""
