"""The losses of pretraining against values worked by hand."""

import math

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

from rl_lightning import Addon
from tests.support.helpers import fit
from tests.support.losses import BOX, PICTURE, WHITE, built, constant, one_step, values
from tests.support.modules import Subject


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
    batch["valid"] = torch.ones(1, 2, dtype=torch.bool)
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
        (target,) = built(name, BOX, BOX).target_networks()
        assert not any(each.requires_grad for each in target.parameters())


def test_atc_contrasts_the_real_pairs_of_a_sequence():
    module = built("ATCModule", BOX, BOX, encoder=torch.nn.Identity, sequence_length=3, delta=2)
    constant(module.contrast.predictor, 0)
    module.contrast.bilinear.weight.data = torch.eye(1)
    frames = torch.tensor([1.0, 2, math.log(2), math.log(3), 99]).view(5, 1, 1)
    batch = TensorDict(observation=frames, valid=torch.arange(5)[:, None] < 3, batch_size=[5, 1])
    # The episode ends with its third step, so the last frame is none of it.
    expected = -(math.log(2 / (2 + 3)) + math.log(9 / (4 + 9))) / 2
    assert values(module.losses(batch, module.encode(batch)))["contrast"] == pytest.approx(expected)


def test_atc_moves_only_a_share_of_the_pictures():
    module = built("ATCModule", PICTURE, BOX, shift=4, shift_probability=0.25)
    frames = torch.randint(256, (1, 2000, 8, 8, 3), dtype=torch.uint8)
    moved = (module.view(frames) != frames).flatten(2).any(-1).float().mean()
    assert moved == pytest.approx(0.25 * 80 / 81, abs=0.04)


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
    entropy = -sum(chance * math.log(chance) for chance in (0.25, 0.75, 0.8, 0.2)) / 2
    expected = {"inverse": -math.log(0.75 * 0.2) / 2, "entropy": -0.01 * entropy, "train/accuracy": 0.5}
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


def test_the_vae_sums_its_error_and_its_kl():
    kl = 0.5 * (math.exp(-4) + 4 - 1) + 2
    plain = built("VAEModule", BOX, BOX, latent_size=2, kl_coef=0.5)
    constant(plain.decoder.networks[0], 3)
    assert values(plain.losses(one_step(), torch.full((1, 1, 2), 2.0))) == pytest.approx(
        {"observation": 9, "kl": kl}
    )


def test_bigans_two_losses_ask_for_opposite_verdicts():
    module = built("BiGANModule", PICTURE, BOX, hidden_sizes=[4])
    module.judge = lambda *_: torch.tensor([[3.0], [1 / 4]]).log()
    assert module.discriminator_losses(None, None)["discriminator"] == pytest.approx(-math.log(0.75 * 0.8))
    assert module.losses(None, None)["generator"] == pytest.approx(-math.log(0.25 * 0.2))


def test_bigans_codes_are_standardised_over_the_minibatch():
    features = torch.tensor([[[0.51, 4.0], [0.49, 4.0]]])
    codes = built("BiGANModule", PICTURE, BOX).codes(features)
    assert codes.flatten().tolist() == pytest.approx([1, 0, -1, 0], abs=1e-3)
    assert torch.equal(built("BiGANModule", PICTURE, BOX, standardize=False).codes(features), features)
    for too_few in (features[:, :1], features[0]):
        with pytest.raises(ValueError, match="features of many"):
            built("BiGANModule", PICTURE, BOX).codes(too_few)
    with pytest.raises(ValueError, match="Raise batch_size"):
        built("BiGANModule", PICTURE, BOX, batch_size=1)


@pytest.mark.parametrize(("spread", "gain"), [(0.25, 2), (0.01, 4)])
def test_bigan_generates_and_judges_differences_from_the_mean_frame(spread, gain):
    module, judged = built("BiGANModule", PICTURE, BOX, input_noise=0), []
    module.frame_moments.update(
        torch.stack([torch.full(PICTURE.shape, 0.6 + each) for each in (spread, -spread)]), lambda sums: sums
    )
    module.generator.register_forward_hook(lambda _, __, outputs: torch.full_like(outputs, 0.4))
    module.discriminator["frame"].register_forward_pre_hook(lambda _, inputs: judged.extend(inputs[0]))
    codes = torch.zeros(1, 1, module.encoder.size)
    assert module.generate(codes).unique().tolist() == pytest.approx([0.6 + 0.4 / gain], abs=1e-4)
    module.judge({"observation": torch.full((1, 1, *PICTURE.shape), 255)}, codes)
    assert [each.unique().item() for each in judged] == pytest.approx([0.4 * gain, 0.4], abs=1e-3)


def test_bigan_learns_the_mean_frame_from_its_minibatches():
    subject, frames = Subject("BiGANModule"), []

    class Keep(Addon):
        def transform_minibatch(self, batch):
            frames.append(batch["observation"].flatten(0, 1) / 255)
            return batch

    module = fit(subject.module(addons=[Keep()], compiled=False), subject.data("rl_lightning/Dot-v0"))
    torch.testing.assert_close(module.frame_moments.mean, torch.cat(frames).mean(0))


@pytest.mark.parametrize("name", ["VAEModule", "BiGANModule", "AttentiveVAEModule"])
def test_generative_modules_log_pictures(name, tmp_path):
    from pytorch_lightning.loggers import TensorBoardLogger
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    subject, logger = Subject(name), TensorBoardLogger(tmp_path)
    fit(subject.module(), subject.data("rl_lightning/Dot-v0", total_steps=32), logger=logger)
    assert any("reconstruction" in tag for tag in EventAccumulator(logger.log_dir).Reload().Tags()["images"])
