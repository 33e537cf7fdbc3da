# The option-critic in four rooms
model:
  class_path: rl_lightning.OptionCriticModule
  init_args:
    gamma: 0.97
    compiled: true
data:
  env: rl_lightning/FourRooms-v0
  total_steps: 100000
