import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rl_lightning import AttentiveVAEModule, SamplerDataModule, load
from rl_lightning.modules.pretraining.attention import Attended, Window
from tests.support.helpers import fit, trainer
from tests.support.losses import BOX, PICTURE, WHITE, built, constant, one_step, values
from tests.support.modules import Subject

FEATURES = torch.zeros(1, 1, 1)


def made(**settings):
    return built("AttentiveVAEModule", PICTURE, BOX, latent_size=1, what_size=1, **settings)


def with_presences(module, *chances):
    """Each object whitens a quarter of the picture, and has a KL of 2."""
    masks = torch.eye(4).repeat_interleave(16, 1).view(4, 1, 8, 8)
    module.attend = lambda *_, **__: [
        Attended(torch.ones(1, 4), torch.tensor([2.0]), torch.tensor([chance]), mask, mask.expand(1, 3, 8, 8))
        for chance, mask in zip(chances, masks, strict=False)
    ]
    return module


def test_the_losses_are_expectations_over_the_number_of_objects():
    module = with_presences(made(kl_coef=3, mask_coef=2, presence_prior=0.25), 0.8, 0.5)
    # There are 0, 1 or 2 with the chances 0.2, 0.4 and 0.4. In the prior, those are 3/4, 3/16 and 1/16.
    of_the_number = 0.2 * math.log(0.2 * 4 / 3) + 0.4 * math.log(0.4 * 16 / 3) + 0.4 * math.log(0.4 * 16)
    assert values(module.losses(one_step().set("observation", WHITE), FEATURES)) == pytest.approx(
        {
            "observation": 0.2 * 192 + 0.4 * 144 + 0.4 * 96,
            "kl": 3 * (of_the_number + 1.2 * 2),
            "mask": 2 * 1.2 / 4,
            "train/objects": 1.2,
        }
    )


def test_the_costs_of_an_object_are_ramped_up_in_training_only():
    class Noting(AttentiveVAEModule):
        def losses(self, batch, features):
            terms = super().losses(batch, features)
            noted.append((self.ramp.item(), terms["kl"].item() > 0, terms["mask"].item() > 0))
            return terms

    subject, noted = Subject("AttentiveVAEModule"), []
    module = fit(Noting(ramp_updates=2, **subject.settings), subject.data(total_steps=32))
    assert noted[:4] == [(0, False, False), (0.5, True, True), (1, True, True), (1, True, True)]
    assert module.ramp == 1


def test_counting_stops_at_the_first_absent_object():
    found = with_presences(made(), 0.9, 0.4, 0.9).find_objects(WHITE[0, 0].numpy())
    assert found.number == 1
    assert found.masks.sum((1, 2)).tolist() == [16, 0, 0] and found.codes.sum(1).tolist() == [4, 0, 0]


@pytest.mark.parametrize("sequential", [False, True])
def test_objects_are_found_alike_alone_and_in_a_batch_and_bad_frames_are_refused(sequential):
    module, frames = made(sequential=sequential), np.random.default_rng(0).integers(256, size=(3, 8, 8, 3))
    if sequential:
        constant(module.attention.presence, 9)
    found = module.find_objects(frames)
    assert [each.shape for each in found] == [(3,), (3, 2, 8, 8), (3, 2, 4)] and (found.number == 2).all()
    assert_close(module.find_objects(frames[1]).codes, found.codes[1])
    assert_close(module.draw(torch.tensor(found.codes).flatten(1))[1].numpy(), found.masks)
    with pytest.raises(ValueError, match="has shape"):
        module.find_objects(frames[:, :4])


def test_a_window_lies_where_its_latent_says_and_reads_only_there():
    where = torch.tensor([[1.5 / 8, 6.5 / 10, 0.5]]).logit()
    window, picture = Window(where, (8, 10), 0.01, 2), torch.arange(80.0).view(1, 1, 8, 10)
    assert_close(window.read(picture), torch.full((1, 1, 2, 2), 16.0), atol=1e-3, rtol=0)
    assert_close(window.mask, (picture[0] == 16).float())
    assert_close(window.write(torch.tensor([[[[1.0, 2], [3, 6]]]])), 3.0 * (picture == 16))


def test_each_step_knows_the_last_ones_latents_and_sees_what_that_left_unexplained():
    module, seen, glimpses = made(patch_size=1, object_size=1), [], []
    attention = module.attention
    constant(attention.where, [0, 0, 40]), constant(attention.what, 7), constant(module.patch, 0.25)
    attention.core.register_forward_pre_hook(lambda _, given: seen.append(given[0].flatten().tolist()))
    attention.glimpse.register_forward_pre_hook(lambda _, given: glimpses.append(given[0].mean().item()))
    module.attend(FEATURES[0] + 5, torch.ones(1, 3, 8, 8), is_random=False)
    assert seen == [[5, 0, 0, 0, 0], [5, 0, 0, 40, 7]] and glimpses == pytest.approx([1, 0.75])


def test_without_the_sequence_every_object_is_present():
    module = made(sequential=False, kl_coef=1, mask_coef=0)
    constant(module.means, 2), constant(module.patch, 0)
    kl = 0.5 * (math.exp(-4) + 4 - 1) + 2
    assert values(module.losses(one_step().set("observation", WHITE), FEATURES)) == pytest.approx(
        {"observation": 192, "kl": 8 * kl, "mask": 0, "train/objects": 2}
    )


def test_a_checkpoint_from_before_the_sequence_embeds_and_draws_as_it_did_and_resumes_in_a_new_module():
    path = Path(__file__).parents[1] / "promises/v3/AttentiveVAEModule.ckpt"
    old, frame = load(path), np.arange(24 * 24 * 3).reshape(24, 24, 3) % 256
    assert old.embed(frame) == pytest.approx([0.380615, -0.403963, -0.101046, -0.425434], abs=1e-4)
    drawn, masks = old.draw(torch.linspace(-1, 1, 14)[None])
    assert [drawn[0, 7, 9].tolist(), masks[0, :, 7, 9].tolist()] == [
        pytest.approx(each, abs=1e-5) for each in [[-0.014985, 0.152582, 0.006663], [0.838268, 0.687334]]
    ]
    module = AttentiveVAEModule(hidden_sizes=[8], batch_size=4, latent_size=4, channels=2)
    data = SamplerDataModule(num_envs=2, rollout_steps=4, total_steps=128, warmup_steps=16, replay_ratio=2)
    trainer().fit(module, data, ckpt_path=path)
    assert module.updates > old.updates and not module.sequential
