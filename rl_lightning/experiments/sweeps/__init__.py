"""Sweeps: many runs of `fit`, each in a process and a slot of its own."""
