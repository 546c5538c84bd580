"""Which passages a model can recite: p_z of sliding windows (Hayes et al., Cooper et al.)."""
