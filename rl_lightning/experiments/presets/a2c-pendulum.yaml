# A2C on Pendulum-v1, in 1M steps
# With twice the zoo's envs it makes half the updates, so it needs a higher rate to finish learning in time.
model:
  class_path: rl_lightning.A2CModule
  init_args:
    learning_rate: linear:3e-3:0
    gamma: 0.9
    gae_lambda: 0.9
    normalize_observations: true
    normalize_rewards: true
data:
  env: Pendulum-v1
  num_envs: 16
  rollout_steps: 8
  total_steps: 1000000
