"""Value-based algorithms, for discrete actions."""
