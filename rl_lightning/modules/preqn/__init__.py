"""PreQN."""
