"""How a classifier fares on perturbed text, after RobTest (Chen, Gao et al., 2023)."""
