"""Takedown methods: one code for every back end."""

from evalray.methods.base import Message, Method, Resources, Row
from evalray.methods.spec import parse_method

__all__ = ["Message", "Method", "Resources", "Row", "parse_method"]
