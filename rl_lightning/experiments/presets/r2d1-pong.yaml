# R2D1 on Pong, asynchronous with the alternating sampler. Meant for a GPU, and not tuned
# Sequences, discount and exploration follow Kapturowski et al. 2019. Replay takes 7.5 GB when it is full.
model:
  class_path: rl_lightning.R2D1Module
  init_args:
    learning_rate: 1e-4
    optimizer_kwargs:
      eps: 0.001
    gamma: 0.997
    n_step: 5
    batch_size: 32
    recurrent: 512
    hidden_sizes: [512]
    sequence_length: 80
    burn_in: 40
    target_update_interval: 100000
    exploration_final_eps: 0.4
    exploration_spread: 7
    max_grad_norm: 80
data:
  env: ALE/Pong-v5
  env_kwargs:
    reward_clipping: false
  sampler: alternating
  num_envs: 32
  rollout_steps: 40
  replay_ratio: 1
  warmup_steps: 50000
  total_steps: 1e7
trainer:
  callbacks:
    - class_path: rl_lightning.callbacks.AsyncThrottle
evaluation:
  max_episode_steps: 5000
