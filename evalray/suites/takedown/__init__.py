"""Copying under takedown methods, after CoTaEval (Wei et al. 2024, arXiv 2406.18664)."""
