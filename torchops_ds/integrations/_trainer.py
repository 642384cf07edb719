"""Puts one of our optimizers in the place of the Hugging Face Trainer's."""

import copy
import functools
import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .._checkpoint import notice
from .._checks import refuse
from .._values import from_texts
from ..optim import FusedAdamWScheduleFree
from ..optim._base import FusedOptimizer
from . import _trainer_arguments as arguments
from ._trainer_arguments import OWNER
from ._trainer_memory import MemorySaver

_log = logging.getLogger("torchops_ds")


def use_in_trainer(trainer: Any, cls: type[FusedOptimizer], **options: Any) -> None:
    """Make a `transformers.Trainer`, or a subclass, train with one of our optimizers.

    Call it before `trainer.train()`. The optimizer gets the groups that the trainer would have made
    itself, with their learning rates, betas, eps and weight decay. It clips in its kernel in the
    Trainer's place, and the Trainer logs the norm from before clipping. On resuming, your options
    for precision and clipping hold, and the checkpoint's state is converted to them::

        use_in_trainer(trainer, FusedAdamW, state_dtype=torch.int8, extra_weight_bits=8)
        trainer.train()

    Args:
        trainer: one that has no optimizer yet.
        cls: a class of `torchops_ds.optim`. `FusedMuon` is told what each parameter is.
        **options: for that class. They take precedence over the training arguments. With
            `extra_weight_bits` and `bf16=True`, a float32 model is cast to bfloat16.
    """
    import transformers

    if not isinstance(trainer, transformers.Trainer):
        refuse(OWNER, "trainer", "a transformers.Trainer", type(trainer).__name__)
    if not (isinstance(cls, type) and issubclass(cls, FusedOptimizer)):
        refuse(OWNER, "cls", "a class of torchops_ds.optim", repr(cls))
    if trainer.optimizer is not None:
        expected = "one without an optimizer (pass it none, and call this before train())"
        refuse(OWNER, "trainer", expected, f"one with {type(trainer.optimizer).__name__}")
    if trainer.is_deepspeed_enabled:
        expected = "one without DeepSpeed (for that, call torchops_ds.compat.install())"
        refuse(OWNER, "trainer", expected, "one with it")
    options = arguments.with_those_of_optim(trainer.args, cls, options)
    options = from_texts(options, cls.textual_arguments)
    # Refuses bad options now, and not after the data has been prepared.
    cls([torch.ones(1, 1)], **arguments.keywords(trainer.args, cls, options)).close()
    _Integration(trainer, cls, options).install()


def _trainable(params: Iterable[torch.Tensor]) -> set[int]:
    return {id(param) for param in params if param.requires_grad}


class _Integration:
    """Its methods take the places of the trainer's and its accelerator's own."""

    def __init__(self, trainer: Any, cls: type[FusedOptimizer], options: dict[str, Any]) -> None:
        self._trainer, self._cls, self._options = trainer, cls, options
        self._memory = MemorySaver(trainer, cls, options)
        self._optimizer: Any = None
        self._has_explained = False
        self._unanswered: list[torch.Tensor] = []

    def install(self) -> None:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        replacements: list[tuple[Any, str, Any]] = [
            (trainer, "create_optimizer", self._create_optimizer),
            (trainer, "_save_optimizer_and_scheduler", self._save),
            (trainer, "_load_optimizer_and_scheduler", self._resume),
            (accelerator, "prepare", self._prepare),
            (accelerator, "clip_grad_norm_", self._clip_grad_norm_),
        ]
        if issubclass(self._cls, FusedAdamWScheduleFree):  # the Trainer does it only to evaluate
            replacements += [
                (trainer, "save_model", self._with_the_average),
                (trainer, "_load_best_model", self._with_the_average),
            ]
            trainer.callback_handler.callbacks.insert(0, self._ending_in_the_average())
        for owner, name, method in replacements:
            own = functools.partial(getattr(type(owner), name), owner)
            setattr(owner, name, functools.partial(method, own))

    def _with_the_average(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._optimizer is not None:
            self._optimizer.eval()
        return method(*arguments, **keywords)

    def _ending_in_the_average(self) -> Any:
        """A callback that comes before any which may save or upload the model."""
        import transformers

        callback: Any = transformers.TrainerCallback()
        callback.on_train_end = lambda *_, **__: self._optimizer.eval()
        return callback

    def _create_optimizer(self, create: Any, model: Any = None) -> Any:
        """The trainer builds torch's AdamW, which has no state yet, and we take its groups."""
        trainer, cls = self._trainer, self._cls
        if trainer.optimizer is not None:
            return trainer.optimizer
        given, trainer.args = trainer.args, copy.copy(trainer.args)
        try:
            arguments.ask_for_adamw(trainer.args, self._options)
            create() if model is None else create(model)
            theirs = trainer.optimizer
        finally:
            trainer.args, trainer.optimizer = given, None
        if not isinstance(theirs, torch.optim.AdamW):  # we would lose the settings of any other
            expected = "one that builds torch's AdamW (if it builds our class, drop this call)"
            refuse(OWNER, "trainer", expected, f"one that builds {type(theirs).__name__}")
        if getattr(trainer.lr_scheduler, "optimizer", None) is theirs:
            expected = "one that makes its scheduler in create_scheduler()"
            refuse(OWNER, "trainer", expected, "one that makes it in create_optimizer()")
        keywords = arguments.keywords(given, cls, self._options, theirs.defaults)
        model = trainer.model if model is None else model
        groups = arguments.groups(theirs, model, cls)
        trained = [param for group in theirs.param_groups for param in group["params"]]
        # The Trainer clips the model's parameters. If those are not ours, it goes on doing so.
        if _trainable(trained) != _trainable(model.parameters()):
            keywords["max_grad_norm"] = self._options.get("max_grad_norm", 0.0)
        self._memory.cast(model, trained)
        self._optimizer = trainer.optimizer = cls(groups, **keywords)
        self._optimizer.register_step_post_hook(self._after_step)
        self._memory.adopt(self._optimizer)
        return trainer.optimizer

    def _prepare(self, prepare: Any, *objects: Any, **keywords: Any) -> Any:
        trainer = self._trainer
        if not any(each is self._optimizer for each in objects if each is not None):
            is_first = trainer.is_fsdp_enabled and trainer.optimizer is None
            if is_first and len(objects) == 1 and objects[0] is trainer.model:
                # An evaluation before training shards the model, and so fixes its dtype.
                return self._prepare(prepare, *objects, trainer.create_optimizer())[0]
            return prepare(*objects, **keywords)
        with self._memory.preparing():
            prepared = prepare(*objects, **keywords)
        self._memory.watch(prepared)
        if trainer.is_world_process_zero() and not self._has_explained:
            self._has_explained = True
            _log.warning("%s", self._optimizer.explain())  # a level that shows by default
        return prepared

    def _clip_grad_norm_(
        self, clip: Any, parameters: Any, max_norm: float, norm_type: float = 2
    ) -> Any:
        """The Trainer asks for this before the step, and logs the answer after it."""
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        groups = getattr(self._optimizer, "param_groups", ())
        ours = (param for group in groups for param in group["params"])
        is_the_trainers = (
            getattr(self._optimizer, "last_grad_norm", None) is not None
            and (max_norm, norm_type) in [(self._trainer.args.max_grad_norm, 2), (math.inf, 2)]
            and _trainable(parameters) == _trainable(ours)
        )
        if not is_the_trainers:
            return clip(parameters, max_norm, norm_type)
        self._unanswered = [torch.full_like(self._optimizer.last_grad_norm, math.nan)]
        return self._unanswered[0]

    def _after_step(self, *_: Any) -> None:
        while self._unanswered:
            self._unanswered.pop().copy_(self._optimizer.last_grad_norm)
        self._memory.after_step()

    def _save(self, save: Any, folder: str) -> None:
        if self._trainer.is_fsdp_enabled or self._optimizer is None:
            return save(folder)
        with self._optimizer.register_state_dict_post_hook(lambda _, saved: notice.add(saved)):
            return save(folder)

    def _resume(self, resume: Any, checkpoint: str | None) -> None:
        """On several ranks, the Trainer would read the whole state into each device's memory."""
        trainer = self._trainer
        files = [Path(checkpoint or "", name) for name in ("optimizer.pt", "scheduler.pt")]
        is_on_host = self._options.get("cpu_offload") or self._options.get("swap_dir") is not None
        is_ours_to_read = is_on_host and checkpoint is not None and not trainer.is_fsdp_enabled
        if not (is_ours_to_read and all(map(Path.is_file, files))):
            return resume(checkpoint)
        state = torch.load(files[0], map_location="cpu", mmap=True, weights_only=True)
        trainer.optimizer.load_state_dict(state)
        trainer.lr_scheduler.load_state_dict(torch.load(files[1], weights_only=True))
