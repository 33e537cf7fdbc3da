"""Encoders that learn from experience without acting on it."""
