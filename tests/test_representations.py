"""The losses of BEAR and of pretraining against hand-worked values, and the addons for pixels."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch.testing import assert_close

from rl_lightning import ATC, RND, Augmentation, Autoencoder, LatentEncoder, TwoViewVAE, load
from rl_lightning.callbacks import Snapshot
from rl_lightning.modules.addons.atc import _RecentFrames
from rl_lightning.nn.functional.augmentations import cut_out, jitter_colors, shift_and_crop
from rl_lightning.nn.functional.losses import info_nce, mean_discrepancy
from tests.envs import AnySpaces
from tests.helpers import are_identical, built, constant, fit, one_step, tensors, values
from tests.test_contract import Subject, Watch

PICTURE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
BOX = spaces.Box(-1, 1, (1,))
WHITE = torch.full((1, 1, 8, 8, 3), 255, dtype=torch.uint8)


def test_info_nce():
    logits = torch.tensor([[3.0, 1, 4], [1, 1, 2], [1, 1, 1]]).log()
    loss, is_right = info_nce(logits, torch.tensor([True, True, False]))
    assert_close(loss[:2], torch.tensor([4 / 3, 2]).log())
    assert is_right[0] and not info_nce(logits)[1][:2].any()


@pytest.mark.parametrize(("kernel", "distance"), [("laplace", 3), ("gaussian", 5)])
def test_the_discrepancy_of_two_points(kernel, distance):
    first, second = torch.tensor([[0.0, 0]]), torch.tensor([[1.0, -2]])
    expected = math.sqrt(2 - 2 * math.exp(-distance / 4))
    assert mean_discrepancy(first, second, kernel, width=2).item() == pytest.approx(expected, abs=1e-5)


def test_bear_takes_the_best_of_pessimistic_values_and_raises_its_multiplier_beyond_the_limit():
    module = built("BEARModule", BOX, BOX, mmd_limit=0.1, kernel_width=0.5, target_samples=2)
    module._draws = lambda policy, features, count: torch.tensor([0.0, 1] * 2)[:count].view(-1, 1, 1)
    for mlp, (slope, offset) in zip(module.target_critics.mlps, [(2, 0), (-1, 7)], strict=True):
        constant(mlp, offset)
        mlp[0].weight.data[0, 1] = slope
    constant(module.critics.mlps[0], 1), constant(module.critics.mlps[1], 2)
    batch = one_step(reward=1, discount=0.5)
    # The two actions have the values (0, 7) and (2, 6), so the target is 1 + 0.5 * 3.
    assert values(module.critic_losses(batch, batch["observation"]))["critic"] == 1.5**2 + 0.5**2
    module.behaviour.sample = lambda features: torch.zeros(4, 1, 1)
    terms, discrepancy = module.actor_losses(batch, batch["observation"]), math.sqrt((1 - math.exp(-1)) / 2)
    assert values(terms)["actor"] == pytest.approx(discrepancy - 1, abs=1e-5)
    terms["multiplier"].backward()
    assert module.log_multiplier.grad.item() == pytest.approx(0.1 - discrepancy, abs=1e-5)


def test_discrete_sac_takes_exact_expectations_over_the_allowed_actions():
    module = built("DiscreteSACModule", BOX, spaces.Discrete(3), ent_coef=0.5)
    constant(module.policy.mlp, [0, math.log(3), 9])
    for critics in (module.critics, module.target_critics):
        constant(critics.mlps[0], [4, 9, 99]), constant(critics.mlps[1], [6, 8, 99])
    allowed = [True, True, False]
    batch = one_step(action=0, reward=1, discount=0.5, action_mask=allowed, next_action_mask=allowed)
    soft = 0.25 * 4 + 0.75 * 8 - 0.5 * (0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    critic = 0.5 * ((4 - 1 - soft / 2) ** 2 + (6 - 1 - soft / 2) ** 2)
    assert values(module.critic_losses(batch, batch["observation"]))["critic"] == pytest.approx(critic)
    assert values(module.actor_losses(batch, batch["observation"]))["actor"] == pytest.approx(-soft)


@pytest.mark.parametrize(("residual", "expected"), [(True, 0.75), (False, 0.5)])
def test_dynamics(residual, expected):
    module = built("DynamicsModule", BOX, BOX, residual=residual)
    constant(module.mlp, [0.5, 3])
    batch = one_step(observation=[0.25], next_observation=[1.0], reward=1)
    assert values(module.losses(batch, batch["observation"])) == {
        "observation": (1 - expected) ** 2,
        "reward": 4,
    }
    assert [each.item() for each in module.simulate([[0.25]], [[0.0]])] == [expected, 3]


def test_atc_and_ats_train_through_the_earlier_frame_only():
    batch = TensorDict(next_observation=torch.tensor([[[1.0, 0], [0, 2]]]), batch_size=[1, 2])
    atc, ats = (
        built(name, spaces.Box(-9, 9, (2,)), BOX, encoder=torch.nn.Identity)
        for name in ("ATCModule", "ATSModule")
    )
    constant(atc.contrast.predictor, [0, 1])
    ats.predictor = torch.nn.Identity()
    atc.contrast.bilinear.weight.data = torch.eye(2)
    features = torch.tensor([[[1.0, -1], [0, 0]]])
    contrast = (math.log(1 + math.exp(-1)) + math.log(1 + math.exp(-2))) / 2
    assert values(atc.losses(batch, features))["contrast"] == pytest.approx(contrast)
    # Less their mean, the later codes are (0.5, -1) and its opposite.
    assert values(ats.losses(batch, features))["similarity"] == pytest.approx(2 - 1.5 / math.sqrt(2 * 1.25))
    for name in ("ATCModule", "ATSModule"):
        assert not any(each.requires_grad for each in built(name, BOX, BOX).momentum_encoder().parameters())


def test_cpc_picks_among_real_frames_only():
    module = built("CPCModule", BOX, BOX, encoder=torch.nn.Identity, horizon=1)
    constant(module.predictor, 1)
    batch = one_step(previous_reward=0).expand(3, 2).clone()
    batch["valid"][1, 1] = False
    features = torch.tensor([[9.0, 9], [1, 2], [4, 99]]).log().unsqueeze(-1)
    assert values(module.losses(batch, features))["contrast"] == pytest.approx(math.log(7**3 / 8) / 3)


def test_the_inverse_model_scores_each_action_between_its_frames():
    module = built("InverseModelModule", BOX, spaces.Discrete(2), encoder=torch.nn.Identity, delta=2)
    constant(module.mlp, [0, math.log(3), math.log(4), 0])
    batch = one_step(action=1, action_mask=[True, True]).expand(3, 1)
    expected = {"inverse": -math.log(0.75 * 0.2) / 2, "train/accuracy": 0.5}
    assert values(module.losses(batch, torch.zeros(3, 1, 1))) == pytest.approx(expected)


def test_pixel_control():
    module = built("PixelControlModule", PICTURE, spaces.Discrete(2), latent_size=1)
    constant(module.head, 0), constant(module.target_head, [1] * 4 + [-1] * 4 + [2] * 4)
    later = torch.zeros_like(WHITE)
    later[..., :4, 4:6, :] = 255
    batch = one_step(action=0, discount=0.5, next_action_mask=[True, True])
    batch.update({"observation": 0 * WHITE, "next_observation": later})
    assert module.changes(batch).tolist() == [[0, 0.5, 0, 0]]
    assert values(module.losses(batch, torch.zeros(1, 1, 1)))["value"] == 0.5 * (3 * 1.5**2 + 2**2)


def test_the_vaes_sum_their_error_and_their_kl():
    batch, kl = one_step().set("observation", WHITE), 0.5 * (math.exp(-4) + 4 - 1) + 2
    plain = built("VAEModule", BOX, BOX, latent_size=2, kl_coef=0.5)
    constant(plain.decoder.networks[0], 3)
    assert values(plain.losses(one_step(), torch.full((1, 1, 2), 2.0))) == pytest.approx(
        {"observation": 9, "kl": kl}
    )
    attentive = built("AttentiveVAEModule", PICTURE, BOX, objects=1, what_size=1, kl_coef=1, latent_size=1)
    constant(attentive.means, 2), constant(attentive.patch, 0)
    assert values(attentive.losses(batch, torch.zeros(1, 1, 1))) == pytest.approx(
        {"observation": 192, "kl": 4 * kl}
    )
    place = torch.tensor([1.5 / 8, 6.5 / 8]).logit()
    assert divmod(int(attentive.draw(torch.cat([place, torch.zeros(2)])[None])[1].argmax()), 8) == (1, 6)


def test_bigans_two_losses_ask_for_opposite_verdicts():
    module = built("BiGANModule", PICTURE, BOX, hidden_sizes=[4])
    module.judge = lambda *_: torch.tensor([[3.0], [1 / 4]]).log()
    assert module.discriminator_losses(None, None)["discriminator"] == pytest.approx(-math.log(0.75 * 0.8))
    assert module.losses(None, None)["generator"] == pytest.approx(-math.log(0.25 * 0.2))


@pytest.mark.parametrize("name", ["VAEModule", "BiGANModule", "AttentiveVAEModule"])
def test_generative_modules_log_pictures(name, tmp_path):
    from pytorch_lightning.loggers import TensorBoardLogger
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    subject, logger = Subject(name), TensorBoardLogger(tmp_path)
    fit(subject.module(), subject.data("rl_lightning/Dot-v0", total_steps=32), logger=logger)
    assert any("reconstruction" in tag for tag in EventAccumulator(logger.log_dir).Reload().Tags()["images"])


def test_augmentations():
    picture = torch.arange(1, 17, dtype=torch.uint8).view(1, 4, 4, 1)
    shifted = shift_and_crop(picture, torch.tensor([[0, 0.9, 0, 0.1]]), shift=1, crop=1)
    assert shifted[0, :, :, 0].tolist() == [[5, 5, 6, 7], [9, 9, 10, 11], [13, 13, 14, 15], [13, 13, 14, 15]]
    cropped = shift_and_crop(picture, torch.tensor([[0, 0, 0.999, 0]]), shift=0, crop=0.5)
    assert cropped[0, :, :, 0].tolist() == [[3, 3, 4, 4]] * 2 + [[7, 7, 8, 8]] * 2
    assert picture[cut_out(picture, torch.tensor([[0.9, 0]]), 0.5) == 0].tolist() == [9, 10, 13, 14]
    pixel, draws = (
        torch.tensor([100, 100, 250], dtype=torch.uint8),
        torch.tensor([[[0.5, 1, 0.5], [0.5, 0.5, 1]]]),
    )
    assert jitter_colors(pixel.view(1, 1, 1, 3), draws, 0.2).flatten().tolist() == [100, 95, 255]


def test_augmentation_differs_between_samples_and_not_along_a_sequence():
    addon = built("DQNModule", PICTURE, spaces.Discrete(2), addons=[Augmentation(color=0.2)]).addons[0]
    frames = torch.randint(256, (8, 8, 3), dtype=torch.uint8).expand(2, 3, 8, 8, 3)
    seen = addon.transform_minibatch(TensorDict(observation=frames, batch_size=[2, 3]))["observation"]
    assert torch.equal(seen[0], seen[1]) and not torch.equal(seen[0, 0], seen[0, 1])


def test_the_atc_addon_pairs_frames_of_one_episode_as_its_ring_wraps():
    ring, step = _RecentFrames(capacity=8, delta=2), torch.arange(12)[:, None]
    for part in TensorDict(observation=step, first=step % 5 == 0, valid=step >= 0, batch_size=[12, 1]).split(
        3
    ):
        ring.add(part)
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


ADDONS = {
    "atc": lambda: ATC(updates_per_step=0.25, batch_size=4, delta=1, stop_gradient=True),
    "reconstruction": lambda: Autoencoder(channels=2, stop_gradient=True),
    "tie": lambda: TwoViewVAE(channels=2, stop_gradient=True),
    "rnd": lambda: RND(warmup_steps=8),
}


@pytest.mark.parametrize("name", ["PPOModule", "SACModule", "DQNModule"])
@pytest.mark.parametrize("term", ADDONS)
def test_an_addon_composes_and_is_saved(name, term):
    subject, watch = Subject(name), Watch()
    module = subject.module(encoder=LatentEncoder, addons=[Augmentation(), ADDONS[term]()])
    data = subject.data(lambda: AnySpaces(PICTURE, BOX if name == "SACModule" else None), total_steps=48)
    fit(module, data, watch, Snapshot(dirpath="run"))
    key = "policy.encoder.network.code.weight"
    assert module.step_metrics[f"loss/{term}"] > 0 and not torch.equal(tensors(module)[key], watch.start[key])
    assert are_identical(load("run/last.ckpt"), module)


@pytest.mark.parametrize("name", ["PPOModule", "DiscreteSACModule", "DQNModule"])
def test_with_the_gradient_stopped_only_the_addon_moves_the_encoder(name):
    subject, watch = Subject(name), Watch()
    module = subject.module(encoder=LatentEncoder, addons=[ATC(updates_per_step=0, stop_gradient=True)])
    after = tensors(fit(module, subject.data(), watch))
    moved = {key for key in after if not torch.equal(after[key], watch.start[key])}
    assert moved and not any(key.startswith("policy.encoder") for key in moved)


def test_atcs_updates_follow_their_schedule():
    addon = ATC(updates_per_step="linear:1:0", batch_size=2, delta=1)
    fit(Subject("PPOModule").module(encoder=LatentEncoder, addons=[addon]), Subject("PPOModule").data())
    assert addon.updates == pytest.approx(sum(8 * (1 - done / 12) for done in range(1, 13)), abs=1)


def test_addons_for_pictures_and_encoders_refuse_to_do_nothing():
    with pytest.raises(ValueError, match="Augmentation changes pictures"):
        built("PPOModule", BOX, BOX, addons=[Augmentation()])
    with pytest.raises(ValueError, match="ATC trains the encoder, but this one is frozen or has no weights"):
        built("PPOModule", BOX, BOX, addons=[ATC()])
