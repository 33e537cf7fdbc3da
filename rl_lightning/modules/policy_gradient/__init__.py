"""On-policy actor-critic algorithms."""
