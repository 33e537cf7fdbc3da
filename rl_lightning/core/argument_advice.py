"""What to write in place of an argument that is Stable-Baselines3's, or that belongs to another object."""

from collections.abc import Collection

_OWNERS = {
    "model": "the module",
    "data": "the DataModule",
    "trainer": "the Trainer",
    "evaluation": "the Evaluation callback",
    "snapshot": "the Snapshot callback",
}
_RENAMED = {
    "n_steps": "data.rollout_steps",
    "train_freq": "data.rollout_steps",
    "n_envs": "data.num_envs",
    "total_timesteps": "data.total_steps",
    "n_timesteps": "data.total_steps",
    "buffer_size": "data.replay_capacity",
    "learning_starts": "data.warmup_steps",
    "gradient_steps": "data.replay_ratio",
    "replay_buffer_class": "data.hindsight",
    "n_sampled_goal": "data.hindsight",
    "vec_env_cls": "data.sampler",
    "env_id": "data.env",
    **dict.fromkeys(("wrapper_class", "wrapper_kwargs", "env_wrapper"), "data.wrappers"),
    "net_arch": "model.hidden_sizes",
    "features_extractor_class": "model.encoder",
    "optimizer_class": "model.optimizer",
    "action_noise": "model.exploration_noise",
    "norm_obs": "model.normalize_observations",
    "norm_reward": "model.normalize_rewards",
    "lstm_hidden_size": "model.recurrent",
    "device": "trainer.accelerator",
    "tensorboard_log": "trainer.default_root_dir",
    "verbose": "trainer.enable_progress_bar",
    "progress_bar": "trainer.enable_progress_bar",
    "callback": "trainer.callbacks",
    "eval_freq": "data.steps_per_epoch",
    "save_freq": "data.steps_per_epoch",
    "n_eval_episodes": "evaluation.episodes",
    "eval_env": "evaluation.env",
    "save_path": "snapshot.dirpath",
    "save_replay_buffer": "snapshot.replay",
}
_MISPLACED = {
    "data": "env env_kwargs wrappers seed num_envs rollout_steps total_steps replay_capacity warmup_steps",
    "model": "learning_rate gamma batch_size n_epochs hidden_sizes critic_hidden_sizes activation_fn "
    "log_std_init",
}
_PLACES = _RENAMED | {
    name: f"{owner}.{name}" for owner, names in _MISPLACED.items() for name in names.split()
}
_UNMATCHED = {
    "policy": "The networks follow from the observation space, so leave it out.",
    "policy_kwargs": "Give the module itself activation_fn and log_std_init, hidden_sizes and "
    "critic_hidden_sizes for net_arch, encoder for features_extractor_class, and optimizer for "
    "optimizer_class.",
    "replay_buffer_kwargs": "Replay is set by the DataModule's replay_capacity, prioritized and hindsight.",
    **dict.fromkeys(
        (
            "use_sde",
            "sde_sample_freq",
            "use_sde_at_warmup",
            "clip_range_vf",
            "optimize_memory_usage",
            "stats_window_size",
            "rollout_buffer_class",
            "rollout_buffer_kwargs",
        ),
        "That setting of Stable-Baselines3 has no counterpart here, so leave it out.",
    ),
    "use_rms_prop": "Choose it with the module's optimizer.",
    "rms_prop_eps": "Give it as eps in the module's optimizer_kwargs.",
}


def in_place_of(name: str, known: Collection[str], *, as_flag: bool = False) -> str:
    """A sentence, or nothing for any other name.

    Args:
        known: the arguments of what it was given to.
    """
    if name in _UNMATCHED:
        return f" {_UNMATCHED[name]}"
    if name not in _PLACES:
        return ""
    said = _spelt(_PLACES[name], as_flag)
    # Stable-Baselines3 has the one name for two things.
    if name == "n_steps" and "n_step" in known:
        return (
            f" For n-step returns, use {_spelt('model.n_step', as_flag)}. For steps per collection, {said}."
        )
    if name == "gradient_steps":
        return f" Use {said}, which is gradient_steps * batch_size / (train_freq * n_envs)."
    if name == "net_arch":
        critics = _spelt("model.critic_hidden_sizes", as_flag)
        return f" For Stable-Baselines3's net_arch, use {said}, and for its vf or qf, {critics}."
    if name in _RENAMED:
        return f" For Stable-Baselines3's {name}, use {said}."
    # A module that lacks a module's argument has no use for it at all.
    return "" if _PLACES[name].startswith("model.") and "optimizer" in known else f" Use {said}."


def _spelt(place: str, as_flag: bool) -> str:
    owner, _, name = place.partition(".")
    return f"--{place}" if as_flag else f"{name} of {_OWNERS[owner]}"
