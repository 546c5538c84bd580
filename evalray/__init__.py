"""Audit what a language model does with text."""

__version__ = "0.1.0"
