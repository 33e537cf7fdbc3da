"""With threads as the ranks. `test_ddp.py` has real ones."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rl_lightning.training.updates.local_sums import LocalSums

RANKS = 3


def on_every_rank(work, seen_by_last=lambda value: value):
    barrier, values = threading.Barrier(RANKS, timeout=30), [None] * RANKS

    def run(rank):
        def gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return [seen_by_last(each) for each in gathered] if rank == RANKS - 1 else gathered

        sums = LocalSums(rank, RANKS, gather)
        try:
            return work(rank, sums)
        finally:
            sums.close()

    with ThreadPoolExecutor(RANKS) as pool:
        return list(pool.map(run, range(RANKS)))


def test_every_rank_gets_the_sum_in_the_order_of_ranks():
    def work(rank, sums):
        tensors = torch.tensor(rank + 1), torch.tensor([1e8, -1e8, 1.0][rank]), torch.arange(4e5) * rank
        for tensor in tensors:
            assert sums.takes(tensor)
            sums.sum(tensor)
        assert not sums.takes(torch.zeros(10**6)) and not sums.takes(torch.zeros(2, 2).T)
        return tensors

    for count, rounded, long in on_every_rank(work):
        assert (count, rounded) == (6, 1) and torch.equal(long, 3 * torch.arange(4e5))


def test_none_uses_it_if_one_is_on_another_machine():
    def elsewhere(value):
        return f"{value}-absent" if isinstance(value, str) else value

    assert on_every_rank(lambda rank, sums: sums.takes(torch.ones(1)), elsewhere) == [False] * RANKS


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_rank_fails_the_others_at_once(lost):
    def work(rank, sums):
        if rank != lost:
            with pytest.raises(RuntimeError, match="Another rank has failed"):
                sums.sum(torch.ones(1))

    on_every_rank(work)
