"""Encoders, heads, recurrent cores and normalisers."""
