# PPO that keeps Hopper to the speed limit of Safety-Gymnasium (needs the mujoco extra)
# With a multiplier that starts at 0, it learns to lunge and fall before the cost mounts up. With these
# settings it learns to stand, for a return of 1,000 at no cost, and does not yet learn to hop.
model:
  class_path: rl_lightning.ConstrainedPPOModule
  init_args:
    learning_rate: linear:5e-4:0
    gamma: 0.995
    batch_size: 128
    n_epochs: 8
    log_std_init: -0.7
    normalize_observations: true
    normalize_rewards: true
    cost_limit: 15
    cost_scale: 30
    pid_gains: [0.5, 0.02, 0.2]
    pid_smoothing: 0.8
    initial_multiplier: 4
data:
  env: rl_lightning/SafetyHopperVelocity-v1
  num_envs: 8
  rollout_steps: 256
  total_steps: 700000
  steps_per_epoch: 50000
evaluation:
  deterministic: false
