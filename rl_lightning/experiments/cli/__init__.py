"""The `rl-lightning` command."""

import errno
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from rl_lightning.core import checks
from rl_lightning.experiments.startup import heavy_imports

_COMMANDS = {
    "fit": "train an agent",
    "validate": "score a checkpoint on its run's evaluation seeds",
    "test": "score a checkpoint on held-out seeds",
    "sweep": "train a grid of settings times seeds, side by side",
    "plot": "draw learning curves over seeds, and print final scores",
    "play": "score a checkpoint, show it in a window or film it",
    "export": "write a checkpoint's policy as an ONNX or torch.export file",
    "collect": "write a Minari data set, from a checkpoint or from random actions",
    "presets": "list the tuned settings that --preset takes",
}
_EXAMPLES = """
examples:
  rl-lightning fit --preset ppo-cartpole --data.total_steps 5e4
  rl-lightning fit --model A2CModule --data.env Acrobot-v1
  rl-lightning fit --preset sac-pendulum --resume
  rl-lightning test --ckpt_path runs/version_0/snapshots/last.ckpt
  rl-lightning sweep sweep.yaml
  rl-lightning plot runs/sweep --out curves.pdf
  rl-lightning play runs/version_0/snapshots/last.ckpt --video agent.mp4
  rl-lightning collect --env ALE/Pong-v5 --out data/pong
  rl-lightning fit --model ATCModule --data.path data/pong
  rl-lightning fit --help
  rl-lightning fit --model.help PPOModule"""


def main(arguments: Sequence[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # For `my_file.MyEnv`, as under `python -m`.
    try:
        if command in ("-h", "--help"):
            listed = "\n".join(f"  {name:<10}{text}" for name, text in _COMMANDS.items())
            print(f"usage: rl-lightning COMMAND [OPTIONS]\n\ncommands:\n{listed}\n{_EXAMPLES}")
        else:
            _run(checks.choice("The command", command, list(_COMMANDS)), rest)
    except (ValueError, TypeError, OSError, ImportError, RuntimeError, FloatingPointError) as error:
        # The parser wraps what a constructor raises in a page of its own.
        is_wrapped = "jsonargparse" in traceback.extract_tb(error.__traceback__)[-1].filename
        cause: BaseException | None = error
        while cause is not None and not _is_our_message(cause):
            cause = (cause.__cause__ or cause.__context__) if is_wrapped else None
        if cause is None and getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            sys.exit(f"rl-lightning: error: The disk is full ({error}). Free some space, and add --resume.")
        if cause is None:
            raise
        sys.exit(f"rl-lightning: error: {cause}")


def _run(command: str, arguments: list[str]) -> None:
    """Each command imports only what it needs, since PyTorch and Lightning take seconds."""
    if command in ("fit", "validate", "test"):
        from rl_lightning.experiments.fit.arguments import expand

        arguments = expand(arguments)
        with heavy_imports():
            from rl_lightning.experiments.fit.lightning_cli import CLI

        CLI(command, arguments)
    else:
        from rl_lightning.experiments.cli import commands

        getattr(commands, command)(commands.Parser(command, _COMMANDS[command]), arguments)


def _is_our_message(error: BaseException) -> bool:
    """Whether it comes from a `raise` of ours. For anything else, the traceback is the explanation."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(__file__).parents[2] in Path(frame.filename).parents
    return is_ours and (frame.line or "").startswith("raise ")
