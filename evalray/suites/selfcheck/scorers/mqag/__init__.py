"""Multiple-choice questions about a sentence, answered from each sample."""
