import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from PIL import Image
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensordict import TensorDict

from rl_lightning import WorldModelModule
from rl_lightning.callbacks import Evaluation
from tests.support.envs import AnySpaces
from tests.support.helpers import MemoryLogger, fit, small_data
from tests.support.losses import LN2, column, floats, replace, with_two_actions
from tests.support.modules import Subject


def test_a_conv_gru_needs_a_picture():
    with pytest.raises(ValueError, match=r"one picture or board.*core='lstm'"):
        fit(WorldModelModule(core="conv-gru"), small_data())


def test_the_variational_world_models_losses():
    module = with_two_actions(
        WorldModelModule(core="variational", latent_size=1, kl_coef=0.5), spaces.MultiBinary(2)
    )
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
