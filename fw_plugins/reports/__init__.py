"""From a run folder to JSON, and from the JSON to pages and tables."""
