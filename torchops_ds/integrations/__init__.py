"""Our optimizers inside other libraries. None of those is imported until you use it."""

from ._trainer import use_in_trainer

__all__ = ["use_in_trainer"]
