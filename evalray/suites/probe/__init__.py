"""Which works can be got out of a model, by any of several probes, under each takedown method."""
