"""PPO, A2C and constrained PPO."""
