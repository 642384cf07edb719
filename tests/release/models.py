"""Tiny models for `FusedMuon(model)`, which reads their modules to make its groups."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from .runs import values

OPTIONS = {"lr": 0.01, "normuon_beta": 0.8}
_SMALL = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 1}
_ATTENTION = {"num_attention_heads": 2, "max_position_embeddings": 4}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "num_key_value_heads": 2}
_OF_TRANSFORMERS = {
    "GptOssForCausalLM": {**_SMALL, **_ATTENTION, **_EXPERTS, "head_dim": 2},
    "BertForPreTraining": {**_SMALL, **_ATTENTION},
    "MambaForCausalLM": {**_SMALL, "state_size": 2, "time_step_rank": 2},
}
NAMES = [*_OF_TRANSFORMERS, "scripted", "wrapped"]
DISTRIBUTED = ["wrapped"]


def _perceptron(wrap=lambda layer: layer):
    layers = nn.Linear(3, 5), nn.Linear(5, 5), nn.Linear(5, 2)
    return nn.Sequential(wrap(layers[0]), nn.Tanh(), wrap(layers[1]), nn.Tanh(), wrap(layers[2]))


def build(name):
    if name in _OF_TRANSFORMERS:
        import transformers

        kind = getattr(transformers, name)
        model = kind(kind.config_class(**_OF_TRANSFORMERS[name]))
    elif name == "scripted":
        model = torch.jit.script(_perceptron())
    else:
        model = _perceptron(checkpoint_wrapper)
    for number, param in enumerate(model.parameters()):
        param.data.copy_(values(param.shape, number, param.dtype))
    return model
