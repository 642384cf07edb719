"""A model, and the loops that people run on it, for comparing an optimizer with torch's."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Model(nn.Module):
    """With a tied weight, a layer used twice, a channels_last kernel, and an unused layer."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = reentrant
        self.embedding, self.head = nn.Embedding(300, 48), nn.Linear(48, 300)
        self.head.weight = self.embedding.weight
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(48, 48), nn.Tanh()) for _ in range(2))
        self.kernel = nn.Parameter(torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last))
        self.gain, self.never = nn.Parameter(torch.ones(())), nn.Linear(2, 2)

    def forward(self, seed):
        tokens = torch.randint(300, (7,), generator=torch.Generator().manual_seed(seed))
        x = self.embedding(tokens.to(self.gain.device)) * self.kernel.reshape(-1) * self.gain
        for layer in (*self.layers, self.layers[0]):
            plain = self.reentrant is None
            x = layer(x) if plain else checkpoint(layer, x, use_reentrant=self.reentrant)
        return self.head(x).float().square().mean()


def _edit(params):
    for param in params:
        param.grad.data.mul_(0.5).nan_to_num_()
        param.grad += torch.ones_like(param) * 0.01
        param.grad.add_(param, alpha=0.1)
        if param.dim() == 2:
            param.grad[0] = 0
            param.grad.t()[1].neg_()
            param.grad[param.grad > 0.5] = 0.5
    params[0].grad = params[0].grad / 2
    torch.clamp(params[1].grad, max=0.01, out=params[1].grad)
    torch._foreach_div_([param.grad for param in params], 3.0)


def _log(params):
    grads = [param.grad for param in params]
    return [
        *(grad.norm() for grad in grads),
        *(grad.abs().max() for grad in grads),
        torch.stack([grad.isfinite().all() for grad in grads]),
        torch.cat([grad.flatten() for grad in grads]),
        torch.tensor(grads[-1].tolist()),
        grads[2].sum(0),
        grads[2].cpu(),
    ]


BETWEEN = {
    "nothing": lambda params: None,
    "clip_grad_norm_": lambda params: nn.utils.clip_grad_norm_(params, 0.5),
    "largest element": lambda params: nn.utils.clip_grad_norm_(params, 0.01, "inf", foreach=True),
    "clip_grad_value_": lambda params: nn.utils.clip_grad_value_(params, 0.01),
    "edits": torch.no_grad()(_edit),
    "logging": _log,
}
"""What a loop does between its last pass and the step."""


def train(model, optimizer, between="nothing", scaler=None, set_to_none=True):
    """Three steps of three passes. Returns the weights, and all that the loop has read."""
    seen = []
    for step in range(3):
        for part in range(3):
            loss = model(3 * step + part) * (torch.inf if scaler and (step, part) == (1, 1) else 1)
            (scaler.scale(loss) if scaler else loss).backward()
        if scaler and between != "nothing":
            scaler.unscale_(optimizer)
        seen.append(BETWEEN[between]([p for p in model.parameters() if p.grad is not None]))
        scaler.step(optimizer) if scaler else optimizer.step()
        if scaler:
            scaler.update()
            seen[-1] = torch.tensor(scaler.get_scale())
        optimizer.zero_grad(set_to_none)
    found = [param.detach() for param in model.parameters()], seen
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to("cpu", copy=True), found)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
