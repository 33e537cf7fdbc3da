import torch
from torch.testing import assert_close

from rl_lightning.envs.tasks import Counter
from tests.support.helpers import Batches, fit, small_data
from tests.support.modules import Subject


def test_the_observer_pays_for_what_it_reads_and_sees_only_the_last_view():
    module = Subject("PlayerObserverModule").module(
        read_cost=[1, 2, 4], gamma=0, recurrent=4, learning_rate=0
    )
    seen, optimize = [], module.optimize
    module.optimize = lambda update, batch: seen.append(batch) or optimize(update, batch)
    fit(module, small_data(Counter, env_kwargs={"label": 9}), raw := Batches())
    (player, observer), reads = seen[:2], raw.batches[0]["reads"]
    assert_close(player["observation"], torch.cat([raw.batches[0]["observation"] * reads, reads], -1))
    assert_close(observer["observation"][1:5], player["observation"][:4])
    assert not observer["observation"][observer["first"]].any()
    assert_close(player["value_target"], torch.ones(16, 2))
    assert_close(observer["value_target"], 1 - reads.float() @ torch.tensor([1.0, 2, 4]))
    assert max(module.step_metrics[f"loss/{who}approx_kl"] for who in ("", "observer_")) < 1e-6
