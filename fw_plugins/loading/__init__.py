"""The loading of models by name, and of their weights from files."""
