# A world model of random mazes, from 500k random steps
model:
  class_path: rl_lightning.WorldModelModule
  init_args:
    core: conv-gru
    learning_rate: linear:4e-3:0
data:
  env: rl_lightning/Maze-v0
  total_steps: 500000
  steps_per_epoch: 50000
