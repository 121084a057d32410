"""Exact answers for tree ensembles: an example for each sample, or a proof that none exists.

``cells`` cuts each column into intervals that no tree tells apart, ``program`` chooses one for each
column by an integer program, and ``solver`` has the model confirm what the program finds.
"""

from fw_plugins.evaluation.exact.solver import solve_exactly

__all__ = ["solve_exactly"]
