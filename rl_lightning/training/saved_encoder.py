"""The encoder of one run, as the `encoder=` of another."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rl_lightning.core import checks, recipes
from rl_lightning.core.files import find_checkpoint
from rl_lightning.core.spaces import Layout
from rl_lightning.nn.observations import ObservationEncoder

EncoderLike = recipes.FactoryLike | Path


def find_encoder(encoder: Any, load: Callable[..., Any]) -> Any:
    """The factory that an `encoder=` stands for, or None."""
    if _names_a_checkpoint(encoder):
        return SavedEncoder.read(encoder, load)
    return encoder if isinstance(encoder, SavedEncoder | None) else recipes.import_factory("encoder", encoder)


def _names_a_checkpoint(encoder: object) -> bool:
    if isinstance(encoder, Mapping):
        return "class_path" not in encoder and bool({"path", "frozen"} & set(encoder))
    if isinstance(encoder, str):  # Not an import path.
        return encoder.endswith(".ckpt") or "/" in encoder or os.sep in encoder or os.path.isdir(encoder)
    return isinstance(encoder, os.PathLike)


class SavedEncoder(recipes.RemembersArguments, nn.Module):
    """Its arguments are all that it takes to build the network again, so an agent's checkpoint stands alone.

    Args:
        network: the factory that made it.
        normalize: whether it standardises observations.
        source: where its weights came from, for the record.
    """

    def __init__(self, network: Any, normalize: bool, frozen: bool, source: str) -> None:
        super().__init__()
        if not (network is None or callable(network)):
            raise recipes.UnresolvedError("it asks for an import")
        self._network, self._normalize, self._frozen, self._source = network, normalize, frozen, source
        self._saved: tuple[Layout, dict[str, Tensor]] | None = None

    @classmethod
    def read(cls, setting: Any, load: Callable[[Path], Any]) -> "SavedEncoder":
        options = dict(setting) if isinstance(setting, Mapping) else {"path": setting}
        if set(options) - {"frozen"} != {"path"}:
            raise ValueError(f"A saved encoder takes the keys path and frozen, not {list(options)}.")
        frozen = checks.flag("The encoder's frozen", options.get("frozen", True))
        path = find_checkpoint(options["path"])
        encoder = load(path).policy_encoder()
        saved = cls(encoder.factory, encoder.normalizes, frozen, str(path))
        saved._saved = encoder.layout, encoder.state_dict()
        return saved

    def make(self, layout: Layout, normalize: bool) -> ObservationEncoder:
        if self._saved is not None:
            self._require_fit(self._saved[0], layout)
        encoder = ObservationEncoder(layout, self._network, self._normalize)
        if (
            normalize
            and not self._normalize
            and not all(each.is_bytes or each.is_index for each in encoder.inputs)
        ):
            raise ValueError(
                f"The encoder in {self._source} was trained on raw observations. Leave out "
                "normalize_observations."
            )
        if self._saved is not None:
            encoder.load_state_dict(self._saved[1])
        return encoder.freeze() if self._frozen else encoder

    def _require_fit(self, saved: Layout, wanted: Layout) -> None:
        if not saved.fits(wanted):
            own = {leaf.key: leaf for leaf in saved.leaves}
            label = next(
                (
                    leaf.label
                    for leaf in wanted.leaves
                    if leaf.key not in own or not Layout(leaf.space, "").fits(Layout(own[leaf.key].space, ""))
                ),
                "observation",
            )
            raise ValueError(
                f"The encoder in {self._source} does not fit this env's {label}: it reads {saved.space}, and "
                f"the env gives {wanted.space}. Pretrain it on data from this env."
            )
