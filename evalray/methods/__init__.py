"""Takedown methods: one code for every back end."""

from evalray.methods.base import DecodingRow, Message, Method, Resources
from evalray.methods.spec import parse_method

__all__ = ["DecodingRow", "Message", "Method", "Resources", "parse_method"]
