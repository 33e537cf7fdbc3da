"""Policies that are conditioned on a latent: a skill, or a belief about the task."""
