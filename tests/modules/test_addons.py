import math

import gymnasium
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch.testing import assert_close

from rl_lightning import (
    ATC,
    RND,
    Augmentation,
    Autoencoder,
    ConstrainedPPOModule,
    DQNModule,
    DurationDiscount,
    LatentEncoder,
    StateInference,
    TwoViewVAE,
    load,
)
from rl_lightning.callbacks import Snapshot
from rl_lightning.envs.tasks import Counter
from rl_lightning.modules.addons.recent_frames import RecentFrames
from tests.support.envs import AnySpaces, in_threes
from tests.support.helpers import Watch, are_identical, fit, small_data, small_ppo, tensors
from tests.support.losses import BOX, HALF, PICTURE, TWO, WHITE, built, constant, one_step, targets, values
from tests.support.modules import ADDONS, Subject


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (ConstrainedPPOModule, r"needs info\['cost'\].* third of six values"),
        (lambda: small_ppo(addons=[StateInference(classes=3)]), r"needs info\['label'\].* from 0 to 2"),
        (lambda: small_ppo(addons=[DurationDiscount()]), r"needs info\['duration'\].* MacroSteps"),
        (lambda: DQNModule(addons=[StateInference()]), "StateInference informs the policy.* DQNModule"),
        (lambda: DQNModule(addons=[DurationDiscount()]), "Set n_step=1"),
    ],
)
def test_what_is_lacking_is_refused_at_setup(make, problem):
    with pytest.raises(ValueError, match=problem):
        fit(make(), small_data(), limit_train_batches=0)


def test_a_macro_step_sums_rewards_and_is_discounted_by_its_duration(notices):
    batch = targets(small_ppo(gamma=0.5, gae_lambda=0, addons=[DurationDiscount()]), small_data(in_threes))
    assert batch["value_target"][:3, 0].tolist() == [3.125, 3.125, 1.5] and not notices
    module = DQNModule(gamma=0.5, n_step=1, addons=[DurationDiscount()])
    module.losses = lambda batch, features: (
        seen.append(batch.clone()) or DQNModule.losses(module, batch, features)
    )
    seen = []
    fit(module, small_data(in_threes, warmup_steps=8))
    assert_close(seen[0]["discount"], 0.5 ** seen[0]["reward"])
    fit(small_ppo(), small_data(in_threes))
    assert "DurationDiscount" in notices[-1]


@pytest.mark.parametrize("coef", [0, 1])
def test_only_labels_train_the_classifier_whose_belief_the_policy_reads(coef):
    module, watch = (
        small_ppo(addons=[StateInference(classes=3, recurrent=4, coef=coef)], recurrent=4),
        Watch(),
    )
    fit(module, small_data("rl_lightning/Opponent-v0"), watch, Snapshot(dirpath="run"))
    key = "policy.informants.0.mlp.2.bias"
    assert torch.equal(tensors(module)[key], watch.start[key]) == (not coef)
    assert module.policy.feature_size == 4 + 3 and are_identical(load("run/last.ckpt"), module)
    constant(module.policy.informants[0].mlp, [0, 0, math.log(2)])
    batch = one_step(observation=0, previous_action=0, previous_reward=0.0).set(
        ("info", "label"), torch.tensor([[2.0]])
    )
    batch["state"] = {name: part[None] for name, part in module.policy.initial_state(1).items()}
    assert values(module.addons[0].losses(batch, None))["label_inference"] == pytest.approx(-coef * HALF)
    with pytest.raises(ValueError, match=r"info\['label'\]=2, which must be .* from 0 to 1"):
        fit(small_ppo(addons=[StateInference()]), small_data("rl_lightning/Opponent-v0", num_envs=16))


def test_rnds_return_runs_through_the_ends_of_episodes():
    addon = RND(coef=2, gamma=0.5, warmup_steps=0)
    addon.novelty = lambda observation, leading: torch.ones(leading)
    data = small_data(Counter, env_kwargs={"length": 1}, num_envs=1, rollout_steps=2, total_steps=2)
    batch = targets(small_ppo(addons=[addon], gae_lambda=1), data)
    # The bonus's running returns are 1 and 1.5, whose spread is 0.25. The env's own advantage is 0.
    assert_close(batch["bonus_target"].flatten(), torch.tensor([4 + 2 + 0.25, 4 + 0.5]))
    assert_close(batch["advantage"], 2 * (batch["bonus_target"] - 1))


def test_rnd_whitens_before_anything_learns_and_never_moves_its_target():
    module, watch = small_ppo(addons=[RND(warmup_steps=64)]), Watch()
    fit(module, small_data("rl_lightning/Dot-v0", total_steps=96), watch)
    assert module.updates == 4 and module.addons[0].whitener.moments[0].count == 96
    for key, after in tensors(module).items():
        if ".target." in key or ".predictor." in key:
            assert torch.equal(after, watch.start[key]) == (".target." in key)


def test_with_replay_the_bonus_is_that_of_the_moment():
    addon = built("DQNModule", BOX, TWO, addons=[RND(coef=2, latent_size=2)]).addons[0]
    constant(addon.target, [0, 0]), constant(addon.predictor, [1, 3])
    addon.scaler.moments.update(torch.tensor([-2.0, 2.0]), lambda sums: sums)
    assert addon.transform_minibatch(one_step(reward=1.0))["reward"].item() == 1 + 2 * 5 / 2
    assert values(addon.losses(one_step(), None)) == {"rnd": 5}
    fit(module := Subject("R2D1Module").module(addons=[RND(warmup_steps=0)]), Subject("R2D1Module").data())
    assert module.step_metrics["loss/rnd"] > 0


def test_augmentation_differs_between_samples_and_not_along_a_sequence():
    addon = built("DQNModule", PICTURE, spaces.Discrete(2), addons=[Augmentation(color=0.2)]).addons[0]
    frames = torch.randint(256, (8, 8, 3), dtype=torch.uint8).expand(2, 3, 8, 8, 3)
    seen = addon.transform_minibatch(TensorDict(observation=frames, batch_size=[2, 3]))["observation"]
    assert torch.equal(seen[0], seen[1]) and not torch.equal(seen[0, 0], seen[0, 1])


def filled_ring():
    """It holds the steps from 4 to 11, of episodes that start at 0, 5 and 10. Step n pays -n."""
    ring, step = RecentFrames(capacity=8, delta=2), torch.arange(12)[:, None]
    steps = TensorDict(
        observation=step, reward=-step, first=step % 5 == 0, valid=step >= 0, batch_size=[12, 1]
    )
    for part in steps.split(3):
        ring.add(part)
    return ring


def test_atcs_priorities_sum_the_sizes_of_rewards_within_the_episode():
    ring, addon = filled_ring(), ATC(reward_priority=2, priority_exponent=2, priority_steps=4)
    sums = [5 + 6 / 2 + 7 / 4 + 8 / 8, 6 + 7 / 2 + 8 / 4 + 9 / 8, 7 + 8 / 2 + 9 / 4]
    assert addon._priorities(ring, ring.starts(), 0.5).tolist() == [1 + 2 * each**2 for each in sums]


@pytest.mark.parametrize(("priority", "share"), [(0, 0.25), (9, 10 / 13)])
def test_atc_draws_pairs_by_their_priorities(priority, share):
    def env():
        counter = Counter(length=5)
        return gymnasium.wrappers.TransformReward(counter, lambda _: float(counter._step == 2))

    addon, drawn = ATC(updates_per_step=0.25, batch_size=256, delta=1, reward_priority=priority), []
    addon.pair_losses = lambda pairs: drawn.append(pairs["earlier"]) or ATC.pair_losses(addon, pairs)
    data = small_data(env, num_envs=1, rollout_steps=10, total_steps=20)
    fit(small_ppo(encoder=LatentEncoder, addons=[addon]), data)
    assert (torch.cat(drawn)[..., 2] == 1).float().mean() == pytest.approx(share, abs=0.05)


def test_the_atc_addon_pairs_frames_of_one_episode_as_its_ring_wraps():
    ring = filled_ring()
    pairs = ring.pairs(ring.starts())
    assert sorted(zip(*(pairs[name][0].tolist() for name in ("earlier", "later")), strict=True)) == [
        (5, 7),
        (6, 8),
        (7, 9),
    ]


def test_the_decoding_addons():
    def encoder(space):
        return LatentEncoder(space, size=2, channels=2)

    addons = [Autoencoder(coef=2, latent_coef=0.1), TwoViewVAE(tied=1, tie_coef=3, kl_coef=0, color=0)]
    autoencoder, vae = built("PPOModule", PICTURE, BOX, encoder=encoder, addons=addons).addons
    batch, codes = one_step().set("observation", WHITE), iter([[3.0, 4], [1.0, 5], [2.0, 9]])
    vae.encoder.trainable_features = lambda _: torch.tensor([[next(codes)]])
    for addon in addons:
        addon.decoder.loss = lambda *_: torch.full((1, 1), 7.0)
    assert values(autoencoder.losses(batch, None)) == {"reconstruction": 2 * (7 + 0.05 * 25)}
    assert values(vae.losses(batch, None)) == pytest.approx(
        {"reconstruction": 7, "prior": 0, "tie": 1.5 * math.exp(4)}
    )


@pytest.mark.parametrize("name", ["PPOModule", "SACModule", "DQNModule"])
@pytest.mark.parametrize("term", ADDONS)
def test_an_addon_composes_and_is_saved(name, term):
    subject, watch = Subject(name), Watch()
    module = subject.module(encoder=LatentEncoder, addons=[Augmentation(), ADDONS[term]()])
    data = subject.data(lambda: AnySpaces(PICTURE, BOX if name == "SACModule" else None), total_steps=48)
    fit(module, data, watch, Snapshot(dirpath="run"))
    key = "policy.encoder.network.trunk.convolutions.0.0.0.weight"
    assert module.step_metrics[f"loss/{term}"] > 0 and not torch.equal(tensors(module)[key], watch.start[key])
    assert are_identical(load("run/last.ckpt"), module)


@pytest.mark.parametrize("name", ["PPOModule", "DiscreteSACModule", "DQNModule"])
def test_with_the_gradient_stopped_the_agent_trains_its_dense_layer_and_not_the_trunk(name):
    subject, watch = Subject(name), Watch()
    module = subject.module(encoder=LatentEncoder, addons=[ATC(updates_per_step=0, stop_gradient=True)])
    after = tensors(fit(module, subject.data(), watch))
    moved = {key for key in after if not torch.equal(after[key], watch.start[key])}
    assert "policy.encoder.network.code.weight" in moved
    assert not any(key.startswith("policy.encoder.network.trunk") for key in moved)


def test_atcs_updates_follow_their_schedule():
    addon = ATC(updates_per_step="linear:1:0", batch_size=2, delta=1)
    fit(Subject("PPOModule").module(encoder=LatentEncoder, addons=[addon]), Subject("PPOModule").data())
    assert addon.updates == pytest.approx(sum(8 * (1 - done / 12) for done in range(12)), abs=1)


def test_addons_for_pictures_and_encoders_refuse_to_do_nothing():
    with pytest.raises(ValueError, match="Augmentation changes pictures"):
        built("PPOModule", BOX, BOX, addons=[Augmentation()])
    with pytest.raises(ValueError, match="ATC trains the encoder, but this one is frozen or has no weights"):
        built("PPOModule", BOX, BOX, addons=[ATC()])


def test_with_replay_nothing_is_learned_during_rnds_warm_up():
    subject = Subject("DQNModule")
    module = fit(subject.module(addons=[RND(warmup_steps=65)]), subject.data())
    assert module.updates == (96 - 64) * 2 // 8


@pytest.mark.parametrize(
    ("name", "addon"),
    [("VAEModule", RND), ("VAEModule", DurationDiscount), ("WorldModelModule", DurationDiscount)],
)
def test_an_addon_for_rewards_is_refused_where_none_are_read(name, addon):
    subject = Subject(name)
    with pytest.raises(ValueError, match=f"{addon.__name__} would do nothing"):
        fit(subject.module(addons=[addon()]), subject.data(in_threes))
