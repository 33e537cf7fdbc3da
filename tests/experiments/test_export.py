import functools
import json
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.onnx._internal.exporter._registration import ONNXRegistry

from rl_lightning import PPOModule, export, load
from rl_lightning.callbacks import Snapshot
from tests.support.cli import cli
from tests.support.envs import AnySpaces, Masked
from tests.support.helpers import NormEncoder, fit, run_script, small_data, small_ppo
from tests.support.modules import ACTION_SPACES, FAMILIES, NARROW_SPACES, OBSERVATION_SPACES, Subject

OWN_POLICIES = [*FAMILIES, "CategoricalDQNModule", "OptionCriticModule", "SMMModule", "PEARLModule"]
PLAIN_ACTIONS = {"discrete": ACTION_SPACES["discrete"], "box": gymnasium.spaces.Box(-3, 1, (2,))}
PLAIN_ACTIONS["any"] = PLAIN_ACTIONS["bounded"] = gymnasium.spaces.Tuple(PLAIN_ACTIONS.values())


def runner(path):
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        names = [each.name for each in session.get_inputs()]
        return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))
    program = torch.export.load(path).module()

    def run(*inputs):
        outputs = program(*map(torch.tensor, inputs))
        return [each.numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run


@pytest.fixture(autouse=True, scope="module")
def _one_table_of_translations():
    """The exporter would spend most of a second on it for each file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib))
        )
        yield


@pytest.mark.parametrize("name", OWN_POLICIES)
def test_every_kind_of_policy_is_exported(name):
    """Nested spaces are read and written alike for all, so one has them."""
    subject, is_nested = Subject(name), name == "PPOModule"
    observations = OBSERVATION_SPACES["nested"] if is_nested else NARROW_SPACES["vector"]
    actions = ACTION_SPACES[subject.actions] if is_nested else PLAIN_ACTIONS[subject.actions]
    spaces = {"observation_space": observations, "action_space": actions}
    data = subject.data(AnySpaces, env_kwargs=spaces, total_steps=48)
    module = fit(subject.module(normalize_observations=is_nested), data)
    inputs, outputs = export(module, "policy.onnx")
    assert [path.name for path in Path().iterdir()] == ["policy.onnx"]
    names = ["observation.camera", "observation.others.0"] if is_nested else ["observation"]
    assert [port.name for port in inputs[: len(names)]] == names

    space = gymnasium.vector.utils.batch_space(observations, 5)
    space.seed(0)
    observation = space.sample()
    seen = [observation["camera"], *observation["others"]] if is_nested else [observation]
    memory = [np.full((5, *port.shape), port.dtype == "bool", port.dtype) for port in inputs[len(seen) :]]
    got = runner("policy.onnx")(*seen, *memory)
    action, _ = module.predict(observation)
    assert len(got) == len(outputs)
    for leaf, values in zip(module.spec.actions.leaves, got, strict=False):
        np.testing.assert_allclose(values, leaf.pick(action), atol=1e-5, strict=True)


@pytest.mark.parametrize("path", ["policy.onnx", "policy.pt2"])
def test_a_recurrent_normalised_policy_plays_real_episodes_as_the_live_one_does(path):
    module = small_ppo(
        recurrent=8, reads_reward=True, normalize_observations=True, encoder=NormEncoder, learning_rate=0.03
    )
    fit(module, small_data("Pendulum-v1", total_steps=256))
    inputs, _ = export(module, path)
    assert [port.name for port in inputs] == ["observation", "state", "episode_start", "reward"]
    run, envs = runner(path), gymnasium.make_vec("Pendulum-v1", 3, max_episode_steps=5)
    observation, _ = envs.reset(seed=0)
    packed, state, reward, actions = (
        np.ones((3, *inputs[1].shape), np.float32),
        None,
        np.zeros(3, np.float32),
        [],
    )
    for step in range(14):
        starts = np.full(3, step % 6 == 0)
        action, packed = run(observation, packed, starts, reward.astype(np.float32))
        expected, state = module.predict(observation, state, starts, reward=reward)
        np.testing.assert_allclose(action, expected, atol=1e-4, strict=True)
        observation, reward, *_ = envs.step(action)
        actions.append(action)
    assert np.std(actions) > 0.01


def test_masks_are_an_input_if_training_had_them(capsys):
    fit(None, small_data(Masked), Snapshot(dirpath="run"))
    cli("export run --out policy.pt2")
    assert "action_mask: bool [batch, 5]" in capsys.readouterr().out
    observations = np.zeros((5, 3), Masked().observation_space.dtype)
    assert runner("policy.pt2")(observations, np.eye(5, dtype=bool))[0].tolist() == [10, 11, 12, 13, 14]
    assert len(export("run/last.ckpt", "free.pt2", action_mask=False)[0]) == 1


def test_both_files_run_without_this_library():
    space = OBSERVATION_SPACES["pixels"]
    data = small_data(
        AnySpaces, env_kwargs={"observation_space": space, "action_space": gymnasium.spaces.Box(0, 9)}
    )
    fit(None, data, Snapshot(dirpath="run"))
    cli("export run/last.ckpt")
    cli("export run/last.ckpt -o run/last.pt2")
    np.save("pixels.npy", pixels := np.stack([space.sample() for _ in range(7)]))
    printed = run_script(
        """
        import sys
        sys.modules["rl_lightning"] = sys.modules["gymnasium"] = sys.modules["tests"] = None
        import numpy, onnxruntime, torch
        pixels = numpy.load("pixels.npy")
        first = onnxruntime.InferenceSession("run/last.onnx").run(None, {"observation": pixels})[0]
        second = torch.export.load("run/last.pt2").module()(torch.tensor(pixels))
        print([first.tolist(), second.tolist()])
        """
    )
    np.testing.assert_allclose(json.loads(printed), [load("run/last.ckpt").predict(pixels)[0]] * 2, atol=1e-5)


class Counting(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.calls = 0

    def forward(self, observation):
        self.calls += 1
        return observation * (-1) ** self.calls


class FixedBatch(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, observation):
        return observation.reshape(len(observation), -1)


@pytest.mark.parametrize(
    ("encoder", "message"), [(Counting, "disagrees with the live policy"), (FixedBatch, r"x.shape\[0\]")]
)
def test_a_wrong_export_is_refused_and_the_former_file_kept(encoder, message):
    module = fit(small_ppo(encoder=encoder), small_data("Pendulum-v1"))
    Path("policy.pt2").write_text("former")
    with pytest.raises((RuntimeError, ValueError), match=message):
        export(module, "policy.pt2")
    assert [path.read_text() for path in Path().iterdir()] == ["former"]


def test_bad_input():
    with pytest.raises(ValueError, match=r"Did you mean '\.onnx'"):
        export(PPOModule(), "policy.onx")
    with pytest.raises(RuntimeError, match="no networks yet"):
        export(PPOModule(), "policy.onnx")
    with pytest.raises(ValueError, match="have no masks"):
        export(fit(None, small_data("Pendulum-v1")), "policy.onnx", action_mask=True)
