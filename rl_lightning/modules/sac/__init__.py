"""Soft actor-critic and its close variants."""
