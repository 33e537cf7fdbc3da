"""The encoder of one run, as the `encoder=` of another."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from rl_lightning.core import checks, recipes
from rl_lightning.core.files import find_checkpoint, names_a_checkpoint
from rl_lightning.core.spaces import Layout
from rl_lightning.nn.observations import ObservationEncoder

EncoderLike = recipes.FactoryLike | Path


def find_encoder(encoder: Any, load: Callable[..., Any]) -> Any:
    """The factory that an `encoder=` stands for, or None."""
    if names_a_checkpoint(encoder):
        return SavedEncoder.read(encoder, load)
    return encoder if isinstance(encoder, SavedEncoder | None) else recipes.import_factory("encoder", encoder)


class SavedEncoder(recipes.RemembersArguments, nn.Module):
    """Its arguments are all that it takes to build the network again, so an agent's checkpoint stands alone.

    Args:
        network: the factory that made it.
        normalize: whether it standardises observations.
        source: where its weights came from, for the record.
        whole: whether its dense layer is taken with its trunk.
    """

    settings_before: ClassVar = {4: {"whole": True}}

    def __init__(self, network: Any, normalize: bool, frozen: bool, source: str, whole: bool = True) -> None:
        super().__init__()
        if not (network is None or callable(network)):
            raise recipes.UnresolvedError("it asks for an import")
        self._network, self._normalize, self._frozen, self._source = network, normalize, frozen, source
        self.whole = whole
        self._saved: tuple[ObservationEncoder] | None = None  # In a tuple, it is none of this one's layers.

    @classmethod
    def read(cls, setting: Any, load: Callable[[Path], Any]) -> "SavedEncoder":
        options = dict(setting) if isinstance(setting, Mapping) else {"path": setting}
        if set(options) - {"frozen", "whole"} != {"path"}:
            raise ValueError(f"A saved encoder takes the keys path, frozen and whole, not {list(options)}.")
        frozen = checks.flag("The encoder's frozen", options.get("frozen", True))
        whole = checks.flag("The encoder's whole", options.get("whole", False))
        path = find_checkpoint(options["path"])
        encoder = load(path).policy_encoder()
        saved = cls(
            encoder.factory, encoder.normalizes, frozen, str(path), whole=whole or not encoder.has_trunk
        )
        saved._saved = (encoder,)
        return saved

    def adopt_settings(self, values: Mapping[str, Any]) -> None:
        self.whole = self.init_arguments["whole"] = values["whole"]

    def make(self, layout: Layout, normalize: bool, whole: bool) -> ObservationEncoder:
        whole = whole or self.whole
        if self._saved is not None:
            self._require_fit(self._saved[0].layout, layout)
        encoder = ObservationEncoder(layout, self._network, self._normalize)
        if not whole and (arguments := encoder.network.arguments_for_agents):
            encoder = ObservationEncoder(
                layout, functools.partial(self._network, **arguments), self._normalize
            )
        if (
            normalize
            and not self._normalize
            and not all(each.is_bytes or each.is_index for each in encoder.inputs)
        ):
            raise ValueError(
                f"The encoder in {self._source} was trained on raw observations. Leave out "
                "normalize_observations."
            )
        for saved in self._saved or ():
            if whole and saved.trunk_moments is not None:
                raise ValueError(
                    f"The dense layer in {self._source} reads convolutions that its agent normalised, so it "
                    "cannot be taken by itself. Leave out whole=True."
                )
            parts = [[each] if whole else [each.inputs, *each.trunk()] for each in (encoder, saved)]
            for part, source in zip(*parts, strict=True):
                part.load_state_dict(source.state_dict())
        return encoder.freeze(whole) if self._frozen else encoder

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
