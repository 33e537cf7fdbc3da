"""Stored episodes: reading them a piece at a time, and collecting them."""
