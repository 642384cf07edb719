"""What other packages may do in our namespace. Imports torchops_ds only when told to."""

import contextlib
import importlib
import io
import os
import warnings

import torch

SCHEMA = (
    "multi_tensor_lion(int chunk_size, Tensor noop_flag, Tensor[] grads, Tensor(a!)[] params, "
    "Tensor(b!)[] exp_avgs, float lr, float beta1, float beta2, SymInt step, float weight_decay)"
    " -> ()"
)
MARK = 42.0

_libraries = []


def load(*modules):
    for module in modules:
        importlib.import_module(module)


def _library():
    _libraries.append(torch.library.Library("deepspeed", "FRAGMENT"))
    return _libraries[-1]


def _marking_lion(chunk_size, noop_flag, grads, params, *others):
    params[0].fill_(MARK)


def define_lion(schema=SCHEMA):
    _library().define(schema)


def register_lion(key):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding a kernel
        _library().impl("multi_tensor_lion", _marking_lion, key, allow_override=True)


def define_lion_as_custom_op():
    schema = SCHEMA.removeprefix("multi_tensor_lion")
    define = torch.library.custom_op(
        "deepspeed::multi_tensor_lion", mutates_args=("params", "exp_avgs"), schema=schema
    )
    _libraries.append(define(_marking_lion))


def lion_on(device):
    """0.5 from our kernels, MARK from the vendor's."""
    flag, grad, param, exp_avg = (torch.full((1,), x, device=device) for x in (0, 1.0, 1.0, 0.0))
    torch.ops.deepspeed.multi_tensor_lion(1, flag, [grad], [param], [exp_avg], 0.5, 0.9, 0.9, 1, 0)
    return param.item()


def norm_of(values, device):
    return torch.ops.deepspeed.grad_norm([torch.tensor(values).to(device)]).item()


def check(*arguments):
    """The status and the output of the command."""
    from torchops_ds.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["check", *arguments]), output.getvalue()


def set_environment(variables):
    os.environ.update(variables)
