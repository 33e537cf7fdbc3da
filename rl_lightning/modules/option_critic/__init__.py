"""The option-critic."""
