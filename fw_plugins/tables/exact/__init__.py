"""Exact answers for trees and linear models: an example for each sample, or a proof of none.

``rows`` writes the inputs that a threat allows as an integer program. ``trees`` and ``additive``
add a model to it, and ``solver`` has the real model confirm what the program finds.
"""
