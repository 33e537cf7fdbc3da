# MuZero by self-play at tic-tac-toe, in 250k steps, scored against a random player
# Random openings show it the positions that a good player would never get into.
model:
  class_path: rl_lightning.MuZeroModule
  init_args:
    players: 2
    gamma: 1
    n_step: 2
    support_size: 0
    value_rescaling: false
    hidden_sizes: [128, 64]
    simulations: 24
    batch_size: 128
    learning_rate: linear:2e-3:0
    root_noise_alpha: 1
data:
  env: rl_lightning/TicTacToe-v0
  env_kwargs:
    random_moves: 4
  num_envs: 32
  replay_capacity: 50000
  replay_ratio: 24
  total_steps: 250000
evaluation:
  episodes: 100
  env_kwargs:
    opponent: random
    random_moves: 0
