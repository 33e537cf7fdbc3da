# PPO on CartPole as a TensorEnv, with 256 envs, in 1M steps
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: linear:3e-3:0
    gamma: 0.98
    gae_lambda: 0.8
    n_epochs: 4
    batch_size: 512
data:
  env: rl_lightning/TensorCartPole-v0
  num_envs: 256
  rollout_steps: 32
  total_steps: 1000000
  steps_per_epoch: 100000
