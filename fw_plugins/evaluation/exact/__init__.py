"""Exact answers for trees and linear models: an example for each sample, or a proof of none.

``rows`` writes the inputs that a threat allows as an integer program. ``trees`` and ``additive``
add a model to it, and ``solver`` has the real model confirm what the program finds.
"""

from fw_plugins.evaluation.exact.solver import solve_exactly

__all__ = ["solve_exactly"]
