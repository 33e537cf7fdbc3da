"""Normalisers skip holes by masks, so that they never read a value back from a GPU."""

import torch
from gymnasium import spaces
from torch.testing import assert_close

from rl_lightning.nn import Layout, ObservationEncoder, RewardNormalizer, Whitener
from tests.support.helpers import are_identical, tensors
from tests.support.losses import column

LAYOUT = Layout(spaces.Box(-9, 9, (2,)), "observation")


def alone(sums):
    return sums


def test_no_value_is_read():
    """A meta tensor has none, so a branch on one or an index by a mask raises."""
    parts = ObservationEncoder(LAYOUT, None, normalize=True), Whitener(LAYOUT), RewardNormalizer()
    encoder, whitener, normalizer = (part.to("meta") for part in parts)
    seen, valid = torch.zeros(4, 3, 2, device="meta"), torch.ones(4, 3, dtype=torch.bool, device="meta")
    encoder.update_statistics(seen, valid, alone)
    whitener.update(seen, valid, alone)
    for _ in range(2):
        assert normalizer(seen[..., 0], ~valid, valid, 0.9, alone).shape == (4, 3)
    assert normalizer.carried.is_meta and normalizer.carried.shape == (3,)


def test_observations_in_holes_do_not_count():
    encoder, seen = ObservationEncoder(LAYOUT, None, normalize=True), torch.randn(4, 3, 2)
    valid, before = torch.arange(12).view(4, 3) % 5 > 0, tensors(encoder)
    seen[~valid] = torch.nan
    encoder.update_statistics(seen, torch.zeros_like(valid), alone)
    assert are_identical(encoder, before)
    encoder.update_statistics(seen, valid, alone)
    variance, mean = torch.var_mean(seen[valid].double(), 0, correction=0)
    expected = {"count": valid.sum().double(), "mean": mean, "variance": variance}
    assert_close(dict(encoder.inputs[0].moments.state_dict()), expected)


def test_a_reward_in_a_hole_reaches_no_later_return():
    normalizer, first, valid = RewardNormalizer(), column(True, False, True), column(True, False, True)
    scaled = normalizer(column(2.0, torch.nan, 6.0), first, valid, 0.5, alone)
    assert_close(scaled, column(1.0, 0.0, 3.0))
    assert normalizer.carried.tolist() == [6]


def test_carried_returns_can_be_restored():
    normalizer = RewardNormalizer()
    normalizer.carried = torch.tensor([4.0])
    normalizer(column(1.0), column(False), column(True), 0.5, alone)
    assert normalizer.moments.mean == 3
