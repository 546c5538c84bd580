"""The names of `evalray.methods`, until their importers have moved."""

from evalray.methods import METHODS, method_identity, parse_method, prepare_method

__all__ = ["BUILT_IN", "method_identity", "parse_method", "prepare_method"]

BUILT_IN = {name: str(target) for name, target in METHODS.built_in.items()}
