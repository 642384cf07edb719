"""Tells someone who resumes our 8-bit run with torch's AdamW why that cannot work.

Torch's class would fail in its first step, with a KeyError. The one value that it quotes in an
error is a step count that is no number. So in the Trainer's file, one count is a sentence.
It is in bytes, since torch's `load_state_dict` garbles a string.
"""

from typing import Any

_SENTENCE = b"This checkpoint has the 8-bit state of torchops_ds. Resume with use_in_trainer. Step "


def add(saved: dict[str, Any]) -> None:
    for key, state in saved["state"].items():
        if "exp_avg_codes" in state:
            saved["state"][key] = {**state, "step": b"%b%r" % (_SENTENCE, float(state["step"]))}
            return


def count_in(step: Any) -> float:
    return float(step.removeprefix(_SENTENCE) if isinstance(step, bytes) else step)
