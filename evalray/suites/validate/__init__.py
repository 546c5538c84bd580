"""Does the model still work? Tasks of lm-evaluation-harness (Biderman et al., arXiv 2405.14782)."""
