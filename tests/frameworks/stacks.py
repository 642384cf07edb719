"""The real Trainer on ranks of the toy device, which Accelerate is told to take for GPUs."""

import contextlib
import gc
import os
import tempfile
from unittest import mock

import torch
import torch.distributed as dist

from torchops_ds import _shards
from torchops_ds.integrations import use_in_trainer
from torchops_ds.optim import FusedAdamW

WORDS = ["<eos>", *"abcdefg"]
STACKS = {
    "one process": {},
    "DDP": {},
    "DDP that rebuilds its buckets": {"ddp_find_unused_parameters": False},
    "FSDP2": {"fsdp": True, "fsdp_config": {}},
    "FSDP2 on the host": {"fsdp": True, "fsdp_config": {"cpu_offload": True}},
}


@contextlib.contextmanager
def _as_on_gpus(is_distributed):
    import accelerate
    from accelerate.state import AcceleratorState, GradientState, PartialState

    device = torch.device("toy", dist.get_rank())
    kind = accelerate.DistributedType["MULTI_GPU" if is_distributed else "NO"]
    env = {"ACCELERATE_TORCH_DEVICE": str(device), "HF_HUB_OFFLINE": "1", "ACCELERATE_USE_CPU": "0"}
    with (
        mock.patch.dict(
            os.environ, env | ({"LOCAL_RANK": str(device.index)} if is_distributed else {})
        ),
        mock.patch.object(
            PartialState,
            "_prepare_backend",
            lambda *_: ("toyccl" if is_distributed else None, kind),
        ),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", lambda: True),
        # TRL would look for kernels for a device that it does not know.
        mock.patch("transformers.PreTrainedModel.set_use_kernels", create=True),
        mock.patch("accelerate.accelerator.is_bf16_available", lambda _: True),
    ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def llama(layers, dtype):
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 184, "intermediate_size": 500, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config).to(dtype)


def _tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "a")
    (
        inner := tokenizers.Tokenizer(words)
    ).pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>")


def _trainer(library, model, folder, settings):
    import transformers

    if library == "Trainer":
        data = [{"input_ids": row, "labels": row} for row in torch.randint(8, (32, 3)).tolist()]
        arguments = transformers.TrainingArguments(folder, **settings)
        return transformers.Trainer(model, arguments, train_dataset=data)
    import datasets
    import trl

    rows = [{"text": f"{x} b"} for x in WORDS[1:]]
    if library == "DPO":
        rows = [{"prompt": x, "chosen": " b", "rejected": " c"} for x in WORDS[1:]]
    with mock.patch("torch.distributed.is_initialized", lambda: False):  # or only rank 0 saves
        model.save_pretrained(name := f"{folder}/model")  # by its name, TRL loads it in float32
    arguments = getattr(trl, f"{library}Config")(
        folder, model_init_kwargs={"device_map": None}, **settings
    )
    data = datasets.Dataset.from_list(rows * 4)
    return getattr(trl, f"{library}Trainer")(
        name, args=arguments, train_dataset=data, processing_class=_tokenizer()
    )


def train(stack, options, layers=2, dtype=torch.bfloat16, library="Trainer", resume=None, **more):
    """With `options` of None, by the Trainer's own optimizer. Returns what was seen."""
    settings = {"max_steps": 3, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "bf16": True}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    settings |= {"optim": "adamw_torch", "save_strategy": "no", "disable_tqdm": True}
    settings |= {"dataloader_pin_memory": False, "log_level": "error", **STACKS[stack], **more}
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    with _as_on_gpus(stack != "one process"), tempfile.TemporaryDirectory() as folder:
        evaluates_first = settings.pop("evaluates_first", False)
        trainer = _trainer(library, llama(layers, dtype), settings.pop("folder", folder), settings)
        if options is not None:
            use_in_trainer(trainer, FusedAdamW, **options)
        if evaluates_first:
            trainer.evaluate(trainer.train_dataset[:2])
        torch.accelerator.reset_peak_memory_stats()
        trainer.train(resume_from_checkpoint=resume)
        peak = torch.accelerator.max_memory_allocated() - before
    model, optimizer = trainer.model, trainer.optimizer.optimizer
    weights = model.state_dict() if options is None else optimizer.fp32_state_dict(model)
    return {
        "peak": peak,
        "count": sum(_shards.local(param).numel() for param in model.parameters()),
        "weights": {name: _shards.gathered(value).cpu().float() for name, value in weights.items()},
        "explained": None if options is None else optimizer.explain().device_bytes,
        "is_pinned": all(_shards.local(param).is_pinned() for param in model.parameters()),
    }


def bytes_a_parameter(stack, options, **settings):
    """On the device, by the slope over depth. And what `explain` says."""
    few, many = (train(stack, options, layers, **settings) for layers in (4, 8))
    return (many["peak"] - few["peak"]) / (many["count"] - few["count"]), many["explained"]
