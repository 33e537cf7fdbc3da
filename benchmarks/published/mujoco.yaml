# CleanRL's PPO row
preset: ppo-hopper
grid:
  data.env: [Hopper-v5, HalfCheetah-v5, Walker2d-v5]
settings:
  evaluation.episodes: 2
seeds: 3
