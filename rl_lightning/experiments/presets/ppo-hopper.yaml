# PPO on Hopper-v5, in 1M steps (needs the mujoco extra)
# The settings are CleanRL's, with its 2048 steps a rollout spread over several envs.
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: linear:3e-4:0
    normalize_observations: true
    normalize_rewards: true
data:
  env: Hopper-v5
  num_envs: 4
  rollout_steps: 512
  total_steps: 1000000
  steps_per_epoch: 50000
