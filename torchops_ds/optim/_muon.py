"""FusedMuon, which has to know more of its parameters than the other classes do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .._checkpoint import migrations
from .._checks import refuse, shape_text, switch
from .._rules.muon.roles import ModelReader
from .._rules.muon.rule_set import ADAMW, MuonRules, dimensions, wants_muon
from .._values import Group, Scalar, from_text
from ._base import FusedOptimizer


class FusedMuon(FusedOptimizer):
    """Muon for the hidden matrices of a model, and AdamW for the rest. For a matrix::

        b = momentum * b + (1 - momentum) * g
        x = momentum * b + (1 - momentum) * g if nesterov else b
        x /= max(norm(x), eps)
        ns_steps times: x = a1 * x + (a2 * x @ x.T + a3 * x @ x.T @ x @ x.T) @ x
        p -= lr * (weight_decay * p + factor * x)

    `a1` to `a3` are `ns_coefficients`, and `adjust_lr_fn` chooses the factor as in torch.

    Args:
        params: a model, whose modules say what each parameter is; printing the optimizer shows the
            outcome. Or tensors or groups, as for any optimizer. A group's `use_muon` says whether
            its matrices are hidden layers, and its `matrices` whether a tensor of more dimensions
            is "stacked" matrices or a convolution's kernel that is "flattened" to one; a matrix
            with a column for each output is "transposed", and a stack of those
            "stacked_transposed". Its `row_splits` are the sizes of bands of rows, such as Q, K and
            V, each of which is a matrix of its own.
        lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn: as for
            `torch.optim.Muon`. AdamW shares the first two. `ns_coefficients` may also be a triple
            for each step, or "polar_express".
        betas, adam_eps: of AdamW, which vectors always get.
        use_muon: for the groups that do not say. Without either, tensors that look like a whole
            model are refused, as its embeddings and head would get Muon.
        normuon_beta: makes it NorMuon, which divides each row of `x` by the root of a running mean
            of its squares. This is that mean's decay; 0.95 is usual.
        cautious_decay: leave out the decay of a matrix's element where `x` has the other sign.
        **options: those of every class. See FusedOptimizer.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
    >>> print(*repr(FusedMuon(model)).splitlines()[-5:], sep="\\n")
        0.weight [8, 4]: Muon
        0.bias [8]: AdamW
        1.weight [2, 8]: AdamW
        1.bias [2]: AdamW
    )
    """

    _rule_set = MuonRules
    _settings = ("_betas", "_earlier_layout", "_may_be_mixed")
    _earlier_layout: migrations.Layout = []  # noqa: RUF012
    _keys_of_groups = ("use_muon", "row_splits", "normuon_beta", "cautious_decay")
    _may_be_mixed = True
    """Whether matrices may stand beside vectors though no group says `use_muon`."""

    def __init__(
        self,
        params: torch.nn.Module | ParamsT,
        lr: Scalar = 1e-3,
        weight_decay: Scalar = 0.1,
        momentum: Scalar = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] | str = (
            3.4445,
            -4.775,
            2.0315,
        ),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        adam_eps: Scalar = 1e-8,
        use_muon: bool | None = None,
        normuon_beta: float | None = None,
        cautious_decay: bool = False,
        **options: Any,
    ) -> None:
        defaults: Group = dict(lr=lr, weight_decay=weight_decay, momentum=momentum)
        defaults.update(nesterov=nesterov, ns_coefficients=ns_coefficients, eps=eps)
        defaults.update(ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn)
        # Each only where it changes something, as a new key would keep old checkpoints out.
        if normuon_beta is not None:
            defaults["normuon_beta"] = normuon_beta
        if switch(type(self).__name__, "cautious_decay", cautious_decay):
            defaults["cautious_decay"] = True
        if use_muon is not None and not switch(type(self).__name__, "use_muon", use_muon):
            defaults["use_muon"] = False
        self._was_told = use_muon is not None
        self._names: dict[int, str] = {}  # by id, as sharding may replace the parameters
        if isinstance(params, torch.nn.Module):
            if use_muon is not None:
                expected = "None beside a model (to choose for yourself, pass groups of tensors)"
                refuse(type(self).__name__, "use_muon", expected, use_muon)
            self._names = {id(param): name for name, param in params.named_parameters()}
            self._earlier_layout = migrations.earlier_layout(params)
            params = ModelReader(params).groups()
        super().__init__(params, {**defaults, "betas": betas, "adam_eps": adam_eps}, **options)
        self._hide_betas()

    def add_param_group(self, param_group: Group) -> None:
        group = param_group if isinstance(param_group, dict) else {}
        uses_muon = {**self.defaults, **group}.get("use_muon")
        if "eps" in group and not wants_muon({"use_muon": from_text(uses_muon)}):
            group.setdefault("adam_eps", group["eps"])  # there it can mean nothing else
        if "betas" not in self.defaults:
            group.setdefault("betas", self._betas)
        super().add_param_group(param_group)

    def __repr__(self) -> str:
        lines = [
            f"    {self._describe(number, group, index)}\n"
            for number, group in enumerate(self.param_groups)
            for index in range(len(group["params"]))
        ]
        return f"{super().__repr__().removesuffix(')')}\nParameters\n{''.join(lines)})"

    def __getstate__(self) -> dict[str, Any]:
        params = (param for group in self.param_groups for param in group["params"])
        names = {param: self._names[id(param)] for param in params if id(param) in self._names}
        return {**super().__getstate__(), "_names": names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = {id(param): name for param, name in state.get("_names", {}).items()}
        super().__setstate__({**state, "_names": names or vars(self).get("_names", {})})
        self._hide_betas()

    def _groups_for(self, saved: dict[str, Any]) -> list[Group]:
        theirs = saved.get("param_groups", ())
        return migrations.regrouped(self.param_groups, self._names, self._earlier_layout, theirs)

    def _describe(self, number: int, group: Group, index: int) -> str:
        param = group["params"][index]
        name = self._names.get(id(param), f"param_groups[{number}]['params'][{index}]")
        if "param_names" in group:
            name = group["param_names"][index]
        if torch.nn.parameter.is_lazy(param):
            return f"{name}: no shape yet"
        rule = "AdamW" if self._context.rules.rule_for(group, param) is ADAMW else "Muon"
        if rule == "Muon" and (param.dim() > 2 or "transposed" in (group.get("matrices") or "")):
            rule += f", {group.get('matrices') or 'flattened'}"
        if rule != "AdamW" and group.get("row_splits"):
            rule += f", split into {shape_text(group['row_splits'])}"
        return f"{name} {shape_text(param.shape)}: {rule}"

    def _hide_betas(self) -> None:
        """OneCycleLR and CyclicLR cycle `momentum` only if they find no `betas` in the defaults."""
        if "betas" in self.defaults:
            self._betas = self.defaults.pop("betas")

    def _admit(self, group: Group) -> None:
        super()._admit(group)
        for index, param in enumerate(group["params"]):
            if hasattr(param, "ds_shape"):  # DeepSpeed leaves it empty between its uses
                expected = "a whole tensor or a DTensor, for its shape (use fully_shard)"
                refuse(type(self).__name__, f"params[{index}]", expected, "a partition of ZeRO 3")
            if dimensions(param) == 3 and wants_muon(group) and group.get("matrices") is None:
                expected = (
                    'a group that says matrices="stacked" (as for experts) or "flattened" (a '
                    "convolution), or FusedMuon(model)"
                )
                refuse(
                    type(self).__name__,
                    f"params[{index}]",
                    expected,
                    f"shape {shape_text(param.shape)}",
                )
        self._expect_no_whole_model()
        # It is what a group without the key does, and so checkpoints without the key still load.
        if group.get("matrices") == "flattened":
            del group["matrices"]

    def _check_first_groups(self) -> None:
        self._may_be_mixed = vars(self).pop("_was_told")
        self._expect_no_whole_model()

    def _expect_no_whole_model(self) -> None:
        groups = self.param_groups
        if self._may_be_mixed or any(group.get("use_muon") is not None for group in groups):
            return
        counts = [dimensions(param) for group in groups for param in group["params"]]
        matrices = sum(count >= 2 for count in counts)
        if 0 < matrices < len(counts):
            expected = (
                "the model itself, as FusedMuon(model), so that its embeddings and head get AdamW; "
                "or use_muon=True on the hidden layers' group and use_muon=False on the others'"
            )
            got = f"{matrices} matrices and {len(counts) - matrices} vectors, with no use_muon"
            refuse(type(self).__name__, "params", expected, got)
