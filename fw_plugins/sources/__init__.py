"""Models and data by name, for the command line and for Python."""
