"""DQN, Categorical DQN and R2D1."""
