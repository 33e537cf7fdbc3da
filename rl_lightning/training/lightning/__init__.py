"""What it takes to run an RL loop under Lightning's Trainer."""
