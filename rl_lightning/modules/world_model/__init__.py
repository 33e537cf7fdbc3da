"""Models that forecast an env's observations."""
