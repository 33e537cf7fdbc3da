seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: -1
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: ppo
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: rl_lightning.modules.policy_gradient.ppo.PPOModule
  init_args:
    learning_rate: 0.0003
    gamma: 0.99
    gae_lambda: 0.95
    clip_range: 0.2
    n_epochs: 1
    batch_size: 64
    ent_coef: 0.0
    vf_coef: 0.5
    max_grad_norm: 0.5
    target_kl: null
    normalize_advantage: true
    hidden_sizes:
    - 4
    encoder: null
    recurrent: false
    normalize_observations: false
    normalize_rewards: false
    addons:
    - class_path: rl_lightning.modules.addons.rnd.RND
      init_args:
        coef: 1.0
        gamma: 0.99
        warmup_steps: 1000
        hidden_sizes:
        - 4
        latent_size: 2
    optimizer: Adam
    optimizer_kwargs: null
    compiled: auto
data:
  env: Pendulum-v1
  env_kwargs: null
  num_envs: 2
  rollout_steps: 4
  total_steps: 64
  steps_per_epoch: 10000
  seed: null
  sampler: auto
  num_workers: null
  affinity: auto
  sampler_device: null
  max_decorrelation_steps: null
  wait_reset: false
  worker_timeout: 60.0
  worker_restarts: null
  replay_capacity: null
  warmup_steps: null
  replay_ratio: null
  prioritized: null
  priority_alpha: null
  priority_beta: null
  hindsight: null
  prefill: null
evaluation:
  episodes: 1
  num_envs: null
  env: null
  env_kwargs: null
  name: null
  max_episode_steps: null
  deterministic: true
snapshot:
  dirpath: null
  mode: last
  gap: 10
  monitor: eval/return
  replay: false
ckpt_path: null
weights_only: null
