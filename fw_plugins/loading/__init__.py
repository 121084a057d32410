"""Models by name, and their weights from files."""
