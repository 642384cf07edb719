"""Layouts, shapes, conversions and routes that GPT-2's step does not meet, each against that."""

import argparse
import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from torchops_ds.optim import FusedAdafactor, FusedAdamW

from .harness import Contender, Result, Seconds, compare, timed
from .more_rules import Adam
from .peers import SEVEN_BYTES
from .workloads import CONVOLUTIONS, GPT2, LORA_448, TINY, parameters

BF16 = torch.bfloat16
Case = tuple[dict[str, Contender], float]
"""Ours, what it is held against, and the least that the second's time over ours should be."""


def _seven_bytes(params: Any) -> FusedAdamW:
    return FusedAdamW(params, keep_options=True, **SEVEN_BYTES)


def _channels_last() -> Case:
    ours, plain = (parameters(CONVOLUTIONS, BF16, channels_last=x) for x in (True, False))
    return {"channels_last": _seven_bytes(ours).step, "contiguous": _seven_bytes(plain).step}, 0.6


def _adafactor() -> Case:
    kinds = FusedAdafactor, FusedAdamW
    return {x.__name__: x(parameters(CONVOLUTIONS, BF16)).step for x in kinds}, 0.25


def _compiled_rule() -> Case:
    ours = torch.compile(Adam(parameters(GPT2, BF16), **SEVEN_BYTES).step)
    return {"compiled": ours, "FusedAdamW": _seven_bytes(parameters(GPT2, BF16)).step}, 0.25


def _eager_rule() -> Case:
    coded, plain = (Adam(parameters(LORA_448), state_dtype=x) for x in (torch.int8, None))
    return {"8-bit state": coded.step, "float state": plain.step}, 0.7


def _against_a_step(name: str, work: Callable[[FusedAdamW], Contender], target: float) -> Case:
    stepped = _seven_bytes(parameters(GPT2, BF16))
    stepped.step()
    return {name: work(stepped), "a step": stepped.step}, target


def _load(optimizer: FusedAdamW, saved: dict[str, Any]) -> Seconds:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the extra bits, which float32 weights have no use for
        return timed(lambda: optimizer.load_state_dict(saved))


def _from_torch(stepped: FusedAdamW) -> Contender:
    (theirs := torch.optim.AdamW(parameters(GPT2), fused=True)).step()
    return lambda: _load(_seven_bytes(stepped.param_groups[0]["params"]), theirs.state_dict())


def _to_torch(stepped: FusedAdamW) -> Contender:
    wide = parameters(GPT2)
    return lambda: _load(FusedAdamW(wide, keep_options=True), stepped.state_dict())


def _float32_weights(stepped: FusedAdamW) -> Contender:
    model = torch.nn.ParameterList(stepped.param_groups[0]["params"])
    return lambda: stepped.fp32_state_dict(model)


def _first_step(stepped: FusedAdamW) -> Contender:
    return lambda: timed(_seven_bytes(stepped.param_groups[0]["params"]).step)


def _dtensors() -> Case:
    mesh, params = init_device_mesh("cpu", (1,)), []
    for plain in parameters(TINY):
        weight, grad = (distribute_tensor(x.detach(), mesh, [Shard(0)]) for x in (plain, plain))
        params.append(torch.nn.Parameter(weight.clone()))
        params[-1].grad = grad
    return {"DTensors": FusedAdamW(params).step, "plain": FusedAdamW(parameters(TINY)).step}, 0.5


def _offloaded() -> Case:
    ours, plain = (FusedAdamW(parameters(TINY), cpu_offload=x).step for x in (True, False))
    return {"cpu_offload": ours, "plain": plain}, 0.5


_CASES: dict[str, Callable[[], Case]] = {
    "7 bytes on a UNet's convolutions": _channels_last,
    "Adafactor on a UNet's convolutions": _adafactor,
    "Adam as a user's rule in 7 bytes, GPT-2": _compiled_rule,
    "Adam as a user's rule, eager, 448 LoRA matrices": _eager_rule,
    "Loading torch's AdamW into 7 bytes": lambda: _against_a_step("load", _from_torch, 0.1),
    "Loading 7 bytes into float32": lambda: _against_a_step("load", _to_torch, 0.1),
    "fp32_state_dict of 7 bytes": lambda: _against_a_step("weights", _float32_weights, 0.1),
    "The first step in 7 bytes": lambda: _against_a_step("the first", _first_step, 0.15),
    "1,000 tiny DTensors": _dtensors,
    "1,000 tiny tensors with cpu_offload": _offloaded,
}


@contextlib.contextmanager
def _one_rank() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group(
            "gloo", store=dist.FileStore(f"{folder}/store", 1), rank=0, world_size=1
        )
        yield
        dist.destroy_process_group()


def run(options: argparse.Namespace) -> Iterator[Result]:
    for title, make in _CASES.items():
        if options.only in title:
            with _one_rank() if make is _dtensors else contextlib.nullcontext():
                contenders, target = make()
                rounds = options.rounds * (10 if "tiny" in title else 1)
                yield compare(title, contenders, rounds, {[*contenders][1]: target})
