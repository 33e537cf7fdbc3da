# PreQN, which has no target network, on Pendulum-v1 in 20k steps
model:
  class_path: rl_lightning.PreQNModule
  init_args:
    gamma: 0.98
data:
  env: Pendulum-v1
  total_steps: 20000
