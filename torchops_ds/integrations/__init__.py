"""Our optimizers inside other libraries. None of those is imported until you use it."""

from ._axolotl import AxolotlPlugin
from ._trainer import use_in_trainer
from ._weights_on_host import offload_weights

__all__ = ["AxolotlPlugin", "offload_weights", "use_in_trainer"]
