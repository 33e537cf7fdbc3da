"""TD3 (Fujimoto et al. 2018, arXiv:1802.09477), and DDPG (Lillicrap et al. 2016, arXiv:1509.02971)."""

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core.declarations import setting
from rl_lightning.nn import NoisyActor, Spec, acting_mode, critic_terms, require_bounded_box, target_copy
from rl_lightning.training.actor_critic_module import ActorCriticModule


class TD3Module(ActorCriticModule):
    """TD3 for bounded Box actions, nested or not. Noise is measured on the scale of -1 to 1."""

    tau: float = setting(0.005, "how far a target update moves the target networks.", low=0, high=1)
    target_policy_noise: float = setting(
        0.2, "the deviation of the noise that smooths a target's action.", low=0
    )
    target_noise_clip: float = setting(0.5, "the limit on that noise.", low=0)
    exploration_noise: float = setting(
        0.1, "the deviation of the noise on actions taken. A number or a schedule.", low=0, scheduled=True
    )
    hidden_sizes = setting(
        None, "the layers of the actor's MLP. None is (400, 300), or (256, 256) on an image."
    )
    learning_rate = 1e-3
    policy_delay = 2

    policy: NoisyActor

    def build_networks(self, spec: Spec) -> None:
        require_bounded_box(self, spec)
        sizes = self.layer_sizes(spec, (400, 300), on_images=(256, 256))
        self.policy = NoisyActor(spec, self.make_encoder(spec), sizes, self.activation_fn)
        self.critics = self.make_critics(spec, sizes)
        self.target_policy, self.target_critics = target_copy(self.policy), target_copy(self.critics)

    def target_networks(self) -> dict[nn.Module, nn.Module]:
        return {self.target_critics: self.critics, self.target_policy: self.policy}

    def critic_parameters(self) -> list[Tensor]:
        return [*self.critics.parameters(), *self.addons.parameters()]

    def anneal(self) -> None:
        self.policy.noise_scale.fill_(self.exploration_noise)

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        with acting_mode(self):
            successor = batch["next_observation"]
            next_action = self.target_policy(self.target_policy.encoder(successor))
            if self.target_policy_noise:
                noise, clip = self.target_policy_noise * torch.randn_like(next_action), self.target_noise_clip
                next_action = (next_action + noise.clamp(-clip, clip)).clamp(-1, 1)
            future = self.target_critics.lowest(self.target_critics.encoder(successor), next_action)
            target = batch["reward"] + batch["discount"] * future
        values = self.critics(features, self.policy.actions.from_tree(batch["action"], batch.shape))
        return critic_terms(values, target, batch["weight"], scale=1.0)

    def actor_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        seen = self.seen_by_critics(batch, features)
        return {"actor": -self.critics(seen, self.policy(features), count=1)[0].mean()}


class DDPGModule(TD3Module):
    """TD3 without its three additions: one critic, no delay, no smoothing."""

    n_critics = 1
    policy_delay = 1
    target_policy_noise = 0.0
