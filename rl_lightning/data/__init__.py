"""Replay and data sets."""
