"""The ensemble: robust accuracy, with passes spent where they can change the answer."""
