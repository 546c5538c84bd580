"""What makes the batched path fast on a CPU: packed weights and an attention kernel."""
