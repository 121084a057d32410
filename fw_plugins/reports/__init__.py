"""From a run folder to JSON, and from the JSON to pages and tables."""

import lazy_loader

# The door: __init__.pyi lists the names that lead into this room. Each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
