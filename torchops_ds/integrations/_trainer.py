"""The Hugging Face Trainer."""

import functools
import inspect
import math
from pathlib import Path
from typing import Any

import torch

from .._checks import refuse
from .._rules.muon.roles import ModelReader
from .._values import Group
from ..optim import FusedMuon
from ..optim._base import FusedOptimizer

_OWNER = "use_in_trainer"
_RESUME = "_load_optimizer_and_scheduler"


def use_in_trainer(trainer: Any, cls: type[FusedOptimizer], **options: Any) -> None:
    """Make a `transformers.Trainer`, or a subclass, train with one of our optimizers.

    Call it before `trainer.train()`. The optimizer gets the learning rate, betas, eps, weight decay
    and `max_grad_norm` of the training arguments. It clips in its kernel in the Trainer's place,
    and the Trainer logs the norm from before clipping. On resuming, your options hold, and the
    checkpoint's state is converted to them::

        use_in_trainer(trainer, FusedAdamW, state_dtype=torch.int8, extra_weight_bits=8)
        trainer.train()

    Args:
        trainer: one that has no optimizer yet.
        cls: a class of `torchops_ds.optim`. `FusedMuon` is told what each parameter is.
        **options: for that class. They take precedence over the training arguments.
    """
    import transformers

    if not isinstance(trainer, transformers.Trainer):
        refuse(_OWNER, "trainer", "a transformers.Trainer", type(trainer).__name__)
    if not (isinstance(cls, type) and issubclass(cls, FusedOptimizer)):
        refuse(_OWNER, "cls", "a class of torchops_ds.optim", repr(cls))
    if trainer.optimizer is not None:
        expected = "one without an optimizer (pass it none, and call this before train())"
        refuse(_OWNER, "trainer", expected, f"one with {type(trainer.optimizer).__name__}")
    if trainer.is_deepspeed_enabled:
        expected = "one without DeepSpeed (for that, call torchops_ds.compat.install())"
        refuse(_OWNER, "trainer", expected, "one with it")
    # Refuses bad options now, and not after the data has been prepared.
    cls([torch.ones(1, 1)], **{**_keywords(trainer.args, cls), **options}).close()
    trainer.create_optimizer = functools.partial(_create_optimizer, trainer, cls, options)
    if options.get("cpu_offload") or options.get("swap_dir") is not None:
        resume = getattr(type(trainer), _RESUME)
        setattr(trainer, _RESUME, functools.partial(_resume_on_the_host, trainer, resume))


def _keywords(arguments: Any, cls: type) -> dict[str, Any]:
    # A limit of inf clips nothing, and still measures the norm for the log.
    limit = arguments.max_grad_norm if (arguments.max_grad_norm or 0) > 0 else math.inf
    keywords = {"lr": arguments.learning_rate, "max_grad_norm": limit, "keep_options": True}
    names = {name for base in cls.__mro__ for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]
    if "betas" in names:  # Adagrad's eps is not Adam's
        keywords["betas"] = arguments.adam_beta1, arguments.adam_beta2
        for name in [name for name in ("adam_eps", "eps") if name in names][:1]:
            keywords[name] = arguments.adam_epsilon
    return keywords


def _groups(trainer: Any, model: torch.nn.Module, cls: type, weight_decay: float) -> list[Group]:
    """The Trainer's two, so that its own checkpoints load. Muon has such a pair for each role."""
    decayed = set(trainer.get_decay_parameter_names(model))
    names = {param: name for name, param in model.named_parameters() if param.requires_grad}
    is_muon, groups = issubclass(cls, FusedMuon), []
    for role in ModelReader(model).groups() if is_muon else [{"params": list(names)}]:
        trained = [param for param in role["params"] if param in names]
        for decays in (True, False):
            members = [param for param in trained if (names[param] in decayed) == decays]
            if members or not is_muon:
                params = [(names[param], param) for param in members] if is_muon else members
                groups.append({**role, "params": params, "weight_decay": weight_decay * decays})
    return groups


def _create_optimizer(trainer: Any, cls: type, options: dict[str, Any], *arguments: Any) -> Any:
    """Takes the place of `trainer.create_optimizer`, and goes through the one of its class."""
    if trainer.optimizer is not None:
        return trainer.optimizer
    model = arguments[0] if arguments and arguments[0] is not None else trainer.model
    groups = _groups(trainer, model, cls, options.get("weight_decay", trainer.args.weight_decay))
    keywords = {**_keywords(trainer.args, cls), **options, "params": groups}
    trainer.optimizer_cls_and_kwargs = cls, keywords
    type(trainer).create_optimizer(trainer, *arguments)
    if not isinstance(optimizer := trainer.optimizer, cls):
        expected = f"a create_optimizer() that builds {cls.__name__}, from optimizer_cls_and_kwargs"
        refuse(_OWNER, "trainer", expected, f"one that builds {type(optimizer).__name__}")
    _clip_in_the_kernel(trainer, optimizer)
    return optimizer


def _clip_in_the_kernel(trainer: Any, optimizer: Any) -> None:
    """The Trainer asks its accelerator to clip before the step, and logs the answer after it."""
    accelerator = trainer.accelerator
    unanswered: list[torch.Tensor] = []

    def clip_grad_norm_(parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        is_the_trainers = norm_type == 2 and max_norm in (trainer.args.max_grad_norm, math.inf)
        if not (is_the_trainers and optimizer.param_groups[0]["max_grad_norm"]):
            return type(accelerator).clip_grad_norm_(accelerator, parameters, max_norm, norm_type)
        unanswered[:] = [torch.full_like(optimizer.last_grad_norm, math.nan)]
        return unanswered[0]

    def answer(*_: Any) -> None:
        while unanswered:
            unanswered.pop().copy_(optimizer.last_grad_norm)

    accelerator.clip_grad_norm_ = clip_grad_norm_
    optimizer.register_step_post_hook(answer)


def _resume_on_the_host(trainer: Any, resume: Any, checkpoint: str | None) -> None:
    """On several ranks, the Trainer would read the whole state into each device's memory."""
    files = [Path(checkpoint or "", name) for name in ("optimizer.pt", "scheduler.pt")]
    if checkpoint is None or trainer.is_fsdp_enabled or not all(map(Path.is_file, files)):
        resume(trainer, checkpoint)
        return
    state = torch.load(files[0], map_location="cpu", mmap=True, weights_only=True)
    trainer.optimizer.load_state_dict(state)
    trainer.lr_scheduler.load_state_dict(torch.load(files[1], weights_only=True))
