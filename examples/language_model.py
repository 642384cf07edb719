"""The model and the text that the fine-tuning examples train."""

from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import transformers
from torch.nn.utils import parametrize

BATCH, LENGTH = 4, 64
_HELD_OUT_ROWS = 16

Encoder = Callable[[str], list[int]]


def built_in_text() -> str:
    """The pages of Python's help(), which every machine has."""
    return "\n".join(topics.values())


def load_model(name: str) -> tuple[torch.nn.Module, Encoder]:
    """A pretrained model with its tokenizer, or for 'tiny' a new GPT-2 that reads bytes."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name == "tiny":
        config = transformers.GPT2Config(
            vocab_size=256, n_positions=LENGTH, n_embd=64, n_layer=2, n_head=2
        )
        return transformers.GPT2LMHeadModel(config).eval(), lambda text: list(text.encode())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # It stays in eval mode: without dropout, runs can be compared step by step.
    # transformers' own kernels refuse a device that they do not know, such as the toy one.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, use_kernels=False
    )
    return model, lambda text: tokenizer(text)["input_ids"]


class Widened(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def compute_in_float32(model: torch.nn.Module) -> None:
    """Whatever dtype the weights and gradients have. So runs differ by the optimizer alone, and a
    CPU without bfloat16 arithmetic takes minutes, not hours."""
    for module in list(model.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, Widened(), unsafe=True)


def loss_of(model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
    logits = model(rows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


class Corpus:
    """Rows of tokens, of which a few are never trained on."""

    def __init__(self, tokens: list[int], device: torch.device) -> None:
        width = LENGTH + 1
        count = len(tokens) // width
        if count < 2:
            raise ValueError(f"text: expected at least {2 * width} tokens, got {len(tokens)}")
        self._generator = torch.Generator().manual_seed(0)
        rows = torch.tensor(tokens[: count * width]).view(count, width)
        rows = rows[torch.randperm(count, generator=self._generator)].to(device)
        held_out = min(_HELD_OUT_ROWS, max(1, count // 10))
        self._held_out, self.training_rows = rows[:held_out], rows[held_out:]

    def batch(self) -> torch.Tensor:
        return self.training_rows[
            torch.randint(len(self.training_rows), (BATCH,), generator=self._generator)
        ]

    @torch.no_grad()
    def held_out_loss(self, model: torch.nn.Module) -> float:
        return loss_of(model, self._held_out).item()
