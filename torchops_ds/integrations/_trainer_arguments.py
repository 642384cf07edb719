"""Turns the Trainer's arguments, and the groups that it makes, into those of one of our classes."""

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import optim
from .._checks import refuse
from .._rules.muon.roles import ModelReader, Role
from .._values import Group

OWNER = "use_in_trainer"

_DEFAULT_OPTIMS = ("adamw_torch", "adamw_torch_fused")
_RULES: dict[str, Any] = {
    "adamw": optim.FusedAdam | optim.FusedAdamW | optim.AdamW8bit,
    "adafactor": optim.FusedAdafactor,
    "adagrad": optim.FusedAdagrad,
    "lion": optim.FusedLion,
    "schedule_free_adamw": optim.FusedAdamWScheduleFree,
    "sgd": optim.FusedSGD,
}
"""By the word for it in the Trainer's `optim`."""
_OPTIM = re.compile(
    r"(paged_)?(schedule_free_adamw|[a-z]+)(?:_(?:torch|bnb|fused|xla|npu))*(?:_(\d+)bit)?"
)

_AT_ADAMWS_RATE: dict[type, dict[str, Any]] = {
    optim.FusedAdafactor: {"scale_parameter": False, "relative_step": False},
    optim.FusedMuon: {"adjust_lr_fn": "match_rms_adamw"},
}
"""What a class needs to take steps of the size that the Trainer's learning rate is meant for."""


def with_those_of_optim(args: Any, cls: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, and what `optim` and `optim_args` ask for. What we cannot do is refused."""
    asked: dict[str, Any] = {}
    for item in re.split(r",(?=\s*\w+\s*=)", args.optim_args) if args.optim_args else ():
        key, has_value, value = item.partition("=")
        if not has_value:
            refuse(OWNER, "optim_args", "entries such as 'eps=1e-6'", repr(args.optim_args))
        asked[key.strip()] = value.strip()
    name = str(getattr(args.optim, "value", args.optim))
    if name not in _DEFAULT_OPTIMS:
        found = _OPTIM.fullmatch(name)
        if not (found and issubclass(cls, _RULES.get(found[2], ()))):
            expected = f"its default, or the rule of {cls.__name__} (drop it, or change the class)"
            refuse(OWNER, "optim", expected, repr(name))
        if found[3] == "8":
            asked.setdefault("state_dtype", torch.int8)
        if found[3] == "4" and "state_dtype" not in {*asked, *options}:
            expected = "state_dtype=torch.int8 beside it, as we have no 4-bit state"
            refuse(OWNER, "optim", expected, repr(name))
        if found[1] and not {"cpu_offload", "swap_dir"} & {*asked, *options}:
            expected = "cpu_offload=True or False beside it, as we do not page"
            refuse(OWNER, "optim", expected, repr(name))
    return {**asked, **options}


def ask_for_adamw(args: Any, options: Mapping[str, Any]) -> None:
    """Change a copy of the arguments, so that the trainer's groups start from our options."""
    args.optim, args.optim_args = _DEFAULT_OPTIMS[0], None
    args.learning_rate = options.get("lr", args.learning_rate)
    args.weight_decay = options.get("weight_decay", args.weight_decay)


def _defaults_of(cls: Any) -> dict[str, Any]:
    """Of the hyperparameters that it takes."""
    if issubclass(cls, optim.ElementwiseOptimizer):
        return dict(cls.hyperparameters)
    signatures = (
        inspect.signature(vars(base).get("__init__", cls)) for base in cls.__mro__[-2::-1]
    )
    return {name: p.default for each in signatures for name, p in each.parameters.items()}


def _translated(adamws: Mapping[str, Any], cls: type) -> dict[str, Any]:
    """Those of AdamW's hyperparameters that mean the same in `cls`, by its names."""
    own, found = _defaults_of(cls), {key: adamws[key] for key in ("lr",) if key in adamws}
    found.update({key: True for key in ("amsgrad", "maximize") if adamws.get(key)})
    if isinstance(own.get("betas"), tuple | list):  # Adagrad's eps is not Adam's
        if "betas" in adamws:
            found["betas"] = (*adamws["betas"][:2], *own["betas"][2:])
        for name in [name for name in ("adam_eps", "eps") if name in own and "eps" in adamws][:1]:
            found[name] = adamws["eps"]
    return found


def keywords(
    args: Any, cls: type, options: Mapping[str, Any], theirs: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`theirs` are the defaults of the AdamW that the trainer has built."""
    if args.weight_decay and "weight_decay" not in _defaults_of(cls):
        expected = f"0, as {cls.__name__} has no such hyperparameter"
        refuse(OWNER, "weight_decay", expected, args.weight_decay)
    if issubclass(cls, optim.FusedProdigy) and "lr" not in options and args.learning_rate < 0.1:
        expected = "about 1, as it multiplies the rate that Prodigy finds (to insist, pass lr=...)"
        refuse(OWNER, "learning_rate", expected, args.learning_rate)
    betas = args.adam_beta1, args.adam_beta2
    theirs = theirs or {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
    # A limit of inf clips nothing, and still measures the norm for the log.
    limit = args.max_grad_norm if (args.max_grad_norm or 0) > 0 else math.inf
    found = {**_translated(theirs, cls), "max_grad_norm": limit, "keep_options": True}
    if issubclass(cls, optim.FusedAdamWScheduleFree) and "warmup_steps" not in options:
        if 0 < args.warmup_steps < 1:
            expected = "a number of steps for Schedule-Free (or pass warmup_steps=... to this call)"
            refuse(OWNER, "warmup_steps", expected, f"the share {args.warmup_steps}")
        found["warmup_steps"] = args.warmup_steps
    for kind, more in _AT_ADAMWS_RATE.items():
        found.update(more if issubclass(cls, kind) else {})
    return {**found, **options}


def groups(theirs: torch.optim.Optimizer, model: torch.nn.Module, cls: type) -> list[Group]:
    """The trainer's, in their order, so that its own checkpoints load."""
    found = []
    for group in theirs.param_groups:
        own = {key: group[key] for key in theirs.defaults if group[key] != theirs.defaults[key]}
        others = {key: value for key, value in group.items() if key not in theirs.defaults}
        found.append({**others, **_translated(own, cls), "weight_decay": group["weight_decay"]})
    return [*_split_by_role(found, model)] if issubclass(cls, optim.FusedMuon) else found


def _split_by_role(found: list[Group], model: torch.nn.Module) -> Iterator[Group]:
    """A parameter that is no part of the model, such as one of a loss, gets AdamW."""
    names = {param: name for name, param in model.named_parameters()}
    strangers = [param for group in found for param in group["params"] if param not in names]
    names.update({param: f"outside the model: {i}" for i, param in enumerate(strangers)})
    for role in (*ModelReader(model).groups(), {**dict(Role.OTHER.value), "params": strangers}):
        has_the_role = set(role["params"])
        for group in found:
            if members := [(names[p], p) for p in group["params"] if p in has_the_role]:
                options = {key: value for key, value in group.items() if key != "param_names"}
                yield {**role, **options, "params": members}
