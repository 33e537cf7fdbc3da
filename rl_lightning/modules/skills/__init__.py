"""DIAYN and SMM, whose policies keep to one skill for an episode."""
