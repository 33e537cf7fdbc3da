# Ten skills for HalfCheetah-v5, with no reward (needs the mujoco extra)
model:
  class_path: rl_lightning.DIAYNModule
  init_args:
    learning_rate: 1e-3
    gamma: 0.9
    tau: 0.02
    hidden_sizes: [64, 64]
    batch_size: 128
    n_skills: 10
    normalize_observations: true
data:
  env: HalfCheetah-v5
  env_kwargs: {max_episode_steps: 100}
  rollout_steps: 5
  total_steps: 24000
