"""Dreamer, MuZero and the world models: losses against hand-worked values, and what they offer users."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from PIL import Image
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensordict import TensorDict
from torch.testing import assert_close

from rl_lightning import DreamerModule, MuZeroModule, PPOModule, WorldModelModule, load
from rl_lightning.callbacks import Evaluation, Snapshot
from rl_lightning.core.specs import Spec
from rl_lightning.nn.functional.losses import (
    binary_cross_entropy,
    categorical_kl,
    gaussian_kl,
    two_hot_cross_entropy,
)
from rl_lightning.nn.functional.returns import lambda_returns
from rl_lightning.nn.normalizers import RunningSpread
from rl_lightning.nn.scalars import ScalarCode
from tests.envs import AnySpaces
from tests.helpers import KeepReplay, MemoryLogger, fit, small_data
from tests.test_contract import Subject

LN2 = math.log(2)
NUMBER = ScalarCode(1, 0, torch.clone, torch.clone)


def column(*values):
    return torch.tensor(values).unsqueeze(1)


def built(module, observations=None):
    module.build(Spec(observations or spaces.Box(-9, 9, (1,)), spaces.Discrete(2)))
    return module


def replace(owner, **parts):
    """Put plain functions in the place of networks."""
    for name, part in parts.items():
        owner._modules.pop(name, None)
        setattr(owner, name, part)


def floats(terms):
    return {name: float(term.detach()) for name, term in terms.items()}


def test_the_elementary_losses():
    log_probs = torch.tensor([0.5, 0.25, 0.25]).log().expand(3, 3)
    assert_close(
        two_hot_cross_entropy(log_probs, torch.tensor([-1.5, 0, 9]), 2), LN2 * torch.tensor([1.25, 2, 2])
    )
    logits = torch.tensor([math.log(3), math.log(3), -200])
    assert_close(
        binary_cross_entropy(logits, torch.tensor([True, False, True])),
        torch.tensor([math.log(4 / 3), 2 * LN2, 200]),
    )
    assert float(categorical_kl(torch.tensor([0.5, 0.5]), torch.tensor([0.2, 0.8]))) == pytest.approx(
        math.log(1.25)
    )
    assert float(gaussian_kl(*torch.tensor([1, 0, 3, LN2]))) == pytest.approx(LN2 + 5 / 8 - 0.5)


def test_lambda_returns():
    # The last is 2 + 0.25 * 8, and the first 1 + 0.5 * (0.25 * 12 + 0.75 * 4).
    returns = lambda_returns(column(1.0, 2.0), column(12.0, 8.0), column(0.5, 0.25), 0.75)
    assert returns.tolist() == [[4], [4]]


def test_the_spread_ignores_outliers_and_blanks():
    values = torch.cat([torch.arange(100.0), torch.tensor([1e6, -1e6])])
    assert float(RunningSpread(0.5)(values, values > -1)) == (95 - 5) / 2


def test_dreamers_actor_and_critic():
    module = built(DreamerModule(horizon=2, gamma=0.5, gae_lambda=0.75, ent_coef=0.1))
    features = column(2.0, 12.0, 8.0).unsqueeze(-1)  # Each is its own value, and four times its reward.
    replace(
        module,
        imagine=lambda *_: [features, column(1.0, 0.5), column(-1.0, -3.0), column(0.5, 1.0)],
        code=NUMBER,
        critic=lambda features: features,
        target_critic=lambda features: features + 1,
        reward_head=lambda features: features / 4,
        return_spread=lambda *_: torch.tensor(2.0),
    )
    starts = {"state": {}, "action_mask": torch.ones(1, 1, 2), "valid": column(True)}
    # The returns are 6 and 4, the scaled advantages 2 and -4, and the weights 1/2 and 1/4.
    assert floats(module.behaviour_losses(TensorDict(starts, [1, 1]))) == pytest.approx(
        {
            "actor": -((-2 + 0.05) / 2 + (12 + 0.1) / 4),
            "critic": (16 + 1) / 2 + (64 + 1) / 4,
            "train/entropy": 0.5,
            "train/value": 2,
        }
    )


def test_dreamers_model_learns_an_episodes_last_observation_and_nothing_after_it():
    module = built(DreamerModule(free_nats=0.1, dynamics_coef=0.5, representation_coef=0.25))
    features = column(1.0, 3.0, 100.0).unsqueeze(-1)
    prior = torch.tensor([[0.5, 0.5], [0.2, 0.8], [0.01, 0.99]]).view(3, 1, 1, 2).requires_grad_()
    posterior = torch.full((3, 1, 1, 2), 0.5, requires_grad=True)
    replace(module.policy.model, prior=lambda _: prior)
    replace(module.decoder, _outputs=lambda features: [features[:, 0]])
    replace(
        module,
        code=NUMBER,
        reward_head=lambda features: features,
        rules_head=lambda features: torch.cat([features.log(), 0 * features, 0 * features], -1),
    )
    batch = {
        "observation": column(0.0, math.e - 1, 5.0).unsqueeze(-1),  # After symlog, 0 and 1.
        "reward": column(5.0, 0.0, 0.0),
        "terminated": column(True, False, False),
        "valid": column(True, False, False),
        "action_mask": torch.ones(3, 1, 2, dtype=bool),
        "weight": column(1.0, 1.0, 1.0),
        "posterior": posterior,
        "state": {"memory": features},
    }
    terms = module.model_losses(TensorDict(batch, [3, 1]), features)
    kl = math.log(1.25)
    assert floats(terms) == pytest.approx(
        {
            "observation": (1 + 4) / 2,
            "reward": 4,
            "continuation": 2 * LN2,
            "dynamics": 0.5 * (0.1 + kl) / 2,
            "representation": 0.25 * (0.1 + kl) / 2,
            "action_mask": 2 * LN2,
            "train/kl": kl / 2,
            "priority": (5 + kl) / 2,
        }
    )
    for name, moved in (("dynamics", [True, False]), ("representation", [False, True])):
        gradients = torch.autograd.grad(terms[name], [prior, posterior], allow_unused=True)
        assert [gradient is not None for gradient in gradients] == moved


def test_dreamers_behaviour_does_not_train_its_model():
    class Apart(DreamerModule):
        def model_losses(self, batch, features):
            return {"priority": batch["weight"][0]}

    subject = Subject("DreamerModule")
    still, moved = (fit(Apart(**subject.settings, learning_rate=rate), subject.data()) for rate in (0, 0.01))
    changed = {
        name.removeprefix("policy.").partition(".")[0]
        for (name, before), after in zip(still.named_parameters(), moved.parameters(), strict=True)
        if not torch.equal(before, after)
    }
    assert changed == {"mlp", "critic", "target_critic"}


def muzero_batch(terminated):
    """An episode that ends after two steps. Each observation is its own value."""
    batch = {
        "observation": column(0.0, 4.0, 8.0, 8.0, 8.0).unsqueeze(-1),
        "action": column(1, 0, 0, 0, 0),
        "reward": column(1.0, 2.0, 0.0, 0.0, 0.0),
        "valid": column(True, True, False, False, False),
        "terminated": column(False, terminated, False, False, False),
        "search_policy": torch.tensor([[1, 0], [0.5, 0.5], *[[1, 0]] * 3]).unsqueeze(1),
        "weight": torch.full((5, 1), 0.5),
    }
    return TensorDict(batch, [5, 1])


def plain_muzero(**settings):
    module = built(MuZeroModule(gamma=0.5, unroll_steps=2, n_step=2, **settings))
    for networks in (module.target, module.policy.networks):
        replace(
            networks,
            code=NUMBER,
            represent=lambda observation: observation,
            advance=lambda state, action: state + 1,
            predict=lambda state: (torch.tensor([0.25, 0.75]).log() + 0 * state, state, 3 * state),
        )
    return module


@pytest.mark.parametrize(
    ("players", "terminated", "expected"),
    [(1, True, [2, 2, 0]), (1, False, [4, 6, 0]), (2, True, [0, 2, 0]), (2, False, [2, -2, 0])],
)
def test_muzeros_values_bootstrap_at_a_time_limit_and_change_sign_with_the_player(
    players, terminated, expected
):
    assert plain_muzero(players=players).value_targets(muzero_batch(terminated))[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("terminated", "value", "priority"), [(True, 4 + (1 + 4) / 2, 2), (False, 16 + 25 / 2, 4)]
)
def test_muzeros_losses(terminated, value, priority):
    """The unrolled values are 0, 1 and 2, and the rewards 3 and 6. What follows a time limit is unknown."""
    terms = plain_muzero().losses(muzero_batch(terminated), torch.zeros(1, 1, 1))
    assert floats(terms) == pytest.approx(
        {
            "policy": 0.5 * (2 * LN2 + math.log(16 / 3) / 2 / 2),
            "value": 0.5 * value,
            "reward": 0.5 * (4 + 16) / 2,
            "train/value": 0,
            "priority": priority,
        }
    )


def test_each_group_of_envs_has_its_temperature():
    module = MuZeroModule(temperature=[0, "linear:9:5"], simulations=5, learning_rate=0, compiled=False)
    subject = Subject("MuZeroModule")
    fit(module, subject.data(total_steps=160, warmup_steps=0, replay_ratio=0.1), kept := KeepReplay())
    fields = kept.replay.storage.fields
    is_most_visited = (fields["action",] == fields["search_policy",].argmax(1)).reshape(2, -1)[:, :80]
    assert is_most_visited[0].all() and 0.2 < is_most_visited[1].mean() < 0.8
    assert module.policy.temperatures.tolist() == [0, 5]


def test_convolutional_self_play_in_workers_and_the_raw_prior():
    module = Subject("MuZeroModule").module(players=2, network="conv", channels=4)
    data = Subject("MuZeroModule").data("rl_lightning/TicTacToe-v0", num_workers=1)
    fit(module, data, Evaluation(episodes=2, env_kwargs={"opponent": "perfect"}), Snapshot(dirpath="run"))
    prior = load("run/last.ckpt", simulations=0)
    assert module.updates and prior.predict(np.zeros((3, 3, 2)), action_mask=np.eye(9)[7])[0] == 7
    with pytest.raises(ValueError, match="simulations above 0"):
        fit(prior, small_data("rl_lightning/TicTacToe-v0", total_steps=200))


@pytest.mark.parametrize(
    ("module", "env", "message"),
    [
        (PPOModule, "rl_lightning/TicTacToe-v0", r"MuZeroModule\(players=2\)"),
        (lambda: MuZeroModule(network="conv"), "CartPole-v1", "one picture or board.*network='mlp'"),
        (lambda: WorldModelModule(core="conv-gru"), "CartPole-v1", "one picture or board.*core='lstm'"),
        (lambda: WorldModelModule(normalize_rewards=True), "CartPole-v1", "reads no rewards"),
    ],
)
def test_refusals(module, env, message):
    with pytest.raises(ValueError, match=message):
        fit(module(), small_data(env))


def test_the_variational_world_models_losses():
    module = built(WorldModelModule(core="variational", latent_size=1, kl_coef=0.5), spaces.MultiBinary(2))
    predictor = module.policy.predictor
    replace(
        predictor,
        posterior=lambda _: torch.tensor([1.0, 0]).expand(2, 1, 2),
        prior=lambda _: torch.tensor([3, LN2]).expand(2, 1, 2),
    )
    replace(predictor.decoder, _outputs=lambda _: [torch.full((2, 2), math.log(3))])
    batch = {"next_observation": torch.tensor([[[1, 0]], [[0, 0]]]), "valid": column(True, False)}
    assert floats(module.losses(TensorDict(batch, [2, 1]), torch.zeros(2, 1, 128))) == pytest.approx(
        {"observation": math.log(16 / 3), "kl": 0.5 * (LN2 + 1 / 8)}
    )


@pytest.mark.parametrize("core", ["lstm", "variational", "conv-gru"])
def test_a_world_model_is_validated_on_fresh_episodes_and_improves(core):
    module, logger = (
        WorldModelModule(core=core, memory_size=16, channels=4, learning_rate=0.01),
        MemoryLogger(),
    )
    data = small_data("rl_lightning/Maze-v0", num_envs=8, total_steps=2560, steps_per_epoch=128)
    fit(module, data, Evaluation(episodes=2), logger=logger)
    first, *_, last = logger.series("eval/loss").values()
    assert last < 0.95 * first


@pytest.mark.parametrize("name", ["DreamerModule", "WorldModelModule"])
def test_forecasts_and_films(name, tmp_path):
    subject = Subject(name)
    data = subject.data("rl_lightning/Dot-v0", total_steps=32)
    module = fit(subject.module(), data, logger=TensorBoardLogger("logs", "", ""))
    with Image.open("logs/pictures/forecast-000000032.gif") as film:
        assert film.height % (2 * 26) == 0 and np.array(film.convert("RGB")).max() == 255
    assert EventAccumulator("logs").Reload().Tags()["images"] == ["pictures/forecast"]

    frames = np.zeros((2, 24, 24, 3), np.uint8)
    forecast = module.forecast(frames, [0, 1, 2, 3, 4])
    assert forecast.shape == (5, 24, 24, 3) and forecast.dtype == np.uint8
    with pytest.raises(ValueError, match="from 1 to 1 observations"):
        module.forecast(frames, [0])


def test_a_forecast_of_nested_observations_has_their_form():
    space = spaces.Dict(choice=spaces.Discrete(3, start=5), place=spaces.Box(-np.inf, np.inf, (2,)))
    subject = Subject("WorldModelModule")
    module = fit(subject.module(), subject.data(lambda: AnySpaces(space, spaces.Discrete(2))))
    forecast = module.forecast({"choice": [6], "place": [[0, 0]]}, [0, 1])
    assert forecast["place"].shape == (2, 2) and set(forecast["choice"]) <= {5, 6, 7}
