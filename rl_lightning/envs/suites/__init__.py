"""Envs of other packages, made from an id with the preprocessing that is usual for them."""
