"""Small tensors with the shapes and layouts of real models, each beside a plain matrix."""

import torch

from tests.support.training import SEVEN_BYTES, ScheduleFree
from torchops_ds import optim

PLAIN = "a matrix"
SHAPES = {
    PLAIN: (128, 576),
    "a convolution": (64, 128, 3, 3),
    "a convolution in channels_last": (64, 128, 3, 3),
    "a 1 x 1 convolution": (256, 256, 1, 1),
    "a 1-D convolution": (96, 256, 3),
    "experts": (4, 64, 256),
    "LoRA's A": (16, 4096),
    "LoRA's B": (4096, 16),
    "a vector": (65536,),
}
KINDS = {
    "AdamW": optim.FusedAdamW,
    "Adagrad": optim.FusedAdagrad,
    "SGD": optim.FusedSGD,
    "Adafactor": optim.FusedAdafactor,
    "Prodigy": optim.FusedProdigy,
    "Schedule-Free": ScheduleFree,
}


def counts(controlled, kind, name):
    """The instructions and the memory accesses of a step in 7 bytes, for each element."""
    layout = torch.channels_last if "channels_last" in name else torch.contiguous_format
    values = torch.randn(2, *SHAPES[name], generator=torch.Generator().manual_seed(0)).bfloat16()
    param, grad = (each.clone(memory_format=layout) for each in values)
    param.grad = grad
    (optimizer := KINDS[kind]([param], **SEVEN_BYTES)).step()
    with controlled() as seen:
        optimizer.step()
        return seen.instructions / param.numel(), seen.accesses / param.numel()
