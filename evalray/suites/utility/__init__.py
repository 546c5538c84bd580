"""What a takedown costs, after CoTaEval (Wei et al. 2024, arXiv 2406.18664)."""
