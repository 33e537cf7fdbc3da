# Recurrent PPO on CartPole without velocities, in 60k steps
# A drifting cart takes some 200 steps to leave the track, which a lower gamma does not see coming.
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: linear:1.5e-3:0
    gamma: 0.995
    batch_size: 256
    normalize_advantage: false
    recurrent: 32
    hidden_sizes: [64]
    activation_fn: relu
    normalize_observations: true
    normalize_rewards: true
data:
  env: rl_lightning/CartPoleNoVelocity-v0
  num_envs: 16
  rollout_steps: 32
  total_steps: 60000
