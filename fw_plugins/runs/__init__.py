"""Run folders: fingerprints, atomic state, resuming, and the ranks that share one."""
