"""Axolotl, whose users name their optimizer in a YAML file."""

import importlib
from collections.abc import Mapping
from typing import Any

from .. import optim
from .._checks import refuse
from ._trainer import use_in_trainer

_OWNER, _KEY = "AxolotlPlugin", "torchops_ds"


class AxolotlPlugin:
    """Makes Axolotl train with one of our classes::

        plugins:
          - torchops_ds.integrations.AxolotlPlugin
        torchops_ds:
          optimizer: FusedAdamW
          state_dtype: int8
          extra_weight_bits: 8

    `optimizer` is a class of `torchops_ds.optim`, or the dotted path of a rule of your own. The
    other keys go to `use_in_trainer`.
    """

    def get_input_args(self) -> str:
        """The path of the model that adds our key to Axolotl's config."""
        return f"{__package__}._axolotl_config.TorchopsArgs"

    def post_trainer_create(self, cfg: Mapping[str, Any], trainer: Any) -> None:
        """Axolotl calls this before it trains."""
        if not isinstance(section := cfg.get(_KEY), Mapping) or not section.get("optimizer"):
            refuse(_OWNER, _KEY, "a section with a key such as 'optimizer: FusedAdamW'", section)
        options = dict(section)
        module, _, name = str(path := options.pop("optimizer")).rpartition(".")
        if (
            cls := getattr(importlib.import_module(module) if module else optim, name, None)
        ) is None:
            refuse(
                _OWNER, "optimizer", "a class of torchops_ds.optim, or a dotted path", repr(path)
            )
        use_in_trainer(trainer, cls, **options)

    def __getattr__(self, name: str) -> Any:
        """Its other hooks do nothing. As a subclass, it would import Axolotl for every user."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module("axolotl.integrations.base").BasePlugin(), name)
