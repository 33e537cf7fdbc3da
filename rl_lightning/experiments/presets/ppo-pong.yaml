# PPO on Pong with no sticky actions, in 2M steps (needs the atari extra)
# The settings are CleanRL's, with rlpyt's smaller CNN and a higher learning rate, which suit a CPU.
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: linear:6e-4:0
    clip_range: 0.1
    n_epochs: 4
    batch_size: 256
    ent_coef: 0.01
    encoder:
      class_path: rl_lightning.CNNEncoder
      init_args: {layers: [[16, 8, 4], [32, 4, 2]], size: 256}
data:
  env: ALE/Pong-v5
  env_kwargs: {repeat_action_probability: 0}
  num_envs: 8
  rollout_steps: 128
  total_steps: 2000000
  steps_per_epoch: 100000
evaluation:
  deterministic: false
