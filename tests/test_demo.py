import re
from statistics import mean

import pytest

from tests.support.process import run_python


def demo(*arguments, **options):
    return run_python("examples/finetune.py", *arguments, **options)


def held_out_losses(output):
    """Before, after our run, and after torch's."""
    return map(float, re.findall(r"loss(?: before:)? (\d+\.\d+)", output))


def test_the_built_in_model_learns_a_text_saved_on_windows(tmp_path):
    text = tmp_path / "mes données.txt"
    text.write_bytes(("Où est le café ?\r\n" * 200).encode("utf-8-sig"))
    # Compiling the model takes most of a minute; the slow test below does.
    environment = {"TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    arguments = ["--model", "tiny", "--optimizer", "lamb", "--text", text]
    result = demo(*arguments, env=environment)
    before, *after = held_out_losses(result.stdout)
    assert len(after) == 2 and max(after) < before - 1
    assert re.search(r"FusedLamb: .* 7.02 bytes a parameter, [\d.]+ ms", result.stdout)


def test_a_file_that_is_not_utf_8_is_named(tmp_path):
    (text := tmp_path / "notes.txt").write_bytes("café".encode("utf-16"))
    result = demo("--model", "tiny", "--text", text, check=False)
    assert result.returncode == 2 and f"{text}: expected a UTF-8 text file" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "lion", "lamb", "muon"])
def test_distilgpt2_learns(optimizer):
    before, ours, exact = held_out_losses(demo("--optimizer", optimizer, timeout=1200).stdout)
    assert ours < before - 0.3
    assert optimizer != "adam" or ours == pytest.approx(exact, abs=0.01)


@pytest.mark.slow
def test_the_plot_of_precision_modes(tmp_path):
    plot = tmp_path / "plot.png"
    arguments = ["--model", "tiny", "--steps", "8", "--lr", "1e-5", "--out", plot]
    output = run_python("examples/precision_modes.py", *arguments).stdout
    found = re.findall(r"^(.+): ([\d.]+) before, ([\d.]+) after", output, re.MULTILINE)
    gains = {mode: float(before) - float(after) for mode, before, after in found}
    assert gains["bf16"] == pytest.approx(gains["fp32"], rel=0.2)
    assert gains["bf16, 7 bytes"] == pytest.approx(gains["fp32"], rel=0.2)
    assert gains["bf16, rounded to nearest"] < 0.7 * gains["fp32"]
    assert plot.read_bytes().startswith(b"\x89PNG")


def last_losses(tmp_path, mode, *arguments):
    only = ["--only", "fp32", mode, "--out", tmp_path / "plot.png"]
    output = run_python("examples/precision_modes.py", *arguments, *only, timeout=1800).stdout
    found = [float(loss) for loss in re.findall(r"([\d.]+) after", output)]
    return found[: len(found) // 2], found[len(found) // 2 :]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["bf16", "bf16, 7 bytes"])
def test_a_fine_tune_ends_where_float32_does(tmp_path, mode):
    exact, ours = last_losses(tmp_path, mode)
    assert ours == pytest.approx(exact, abs=0.01)


@pytest.mark.slow
def test_adafactor_ends_near_it(tmp_path):
    exact, ours = last_losses(tmp_path, "bf16, Adafactor")
    assert ours == pytest.approx(exact, abs=0.02)


@pytest.mark.slow
def test_a_run_from_scratch_ends_where_float32_does(tmp_path):
    arguments = ["--model=tiny", "--steps=2000", "--lr=2e-3", "--decay", "--seeds=3"]
    exact, ours = last_losses(tmp_path, "bf16, 7 bytes", *arguments)
    assert sum(ours) / 3 <= max(exact)


def from_scratch(tmp_path, *arguments):
    """For each optimizer, its learning rate and its mean loss."""
    plot = tmp_path / "plot.png"
    output = run_python("examples/muon_from_scratch.py", *arguments, "--out", plot, timeout=3000)
    assert plot.read_bytes().startswith(b"\x89PNG")
    rows = re.findall(r"^(.+), lr (\S+): held-out loss (.+)", output.stdout, re.MULTILINE)
    return {name: (float(lr), mean(map(float, losses.split(",")))) for name, lr, losses in rows}


@pytest.mark.slow
def test_each_run_from_scratch_finds_a_rate_at_which_it_learns(tmp_path):
    found = from_scratch(tmp_path, "--steps", "20", "--seeds", "2")
    assert len(found) == 8
    assert all(4e-3 < lr < 0.1 and loss < 3.6 for lr, loss in found.values())


@pytest.mark.slow
def test_muon_from_scratch_reaches_the_loss_of_torchs(tmp_path):
    names = ["torch's Muon", "Muon", "8-bit state", "all three"]
    (_, theirs), *ours = from_scratch(tmp_path, "--lr", "2e-3", "--only", *names).values()
    assert len(ours) == 3 and theirs < 2.1
    assert max(loss for _, loss in ours) <= theirs + 0.02


@pytest.mark.slow
def test_smollm2_learns_alike_in_each_way_and_in_less_than_its_weights(tmp_path):
    output = run_python("examples/does_not_fit.py", "--swap-dir", tmp_path, timeout=1800).stdout
    rows = re.findall(r"([\d.]+) times the weights; loss ([\d.]+) to ([\d.]+)", output)
    peaks, before, after = ([*map(float, column)] for column in zip(*rows, strict=True))
    assert peaks[0] > peaks[1] > peaks[2] > 1 > peaks[3] == peaks[4]
    assert max(after) < min(before) - 0.05 and max(after) - min(after) < 0.01


@pytest.mark.parametrize(
    "arguments",
    [
        ["--model", "tiny", "--steps", "80"],
        pytest.param(["--model", "tiny", "--optimizer", "schedule-free"], marks=pytest.mark.slow),
    ],
)
def test_the_unet_learns_and_its_average_is_saved(arguments, tmp_path):
    output = run_python("examples/image_model.py", *arguments, "--out", tmp_path).stdout
    before, *after = map(float, re.findall(r"held-out loss .*: ([\d.]+)", output))
    assert len(set(after)) == 2 and max(after) < 0.6 * before
    assert (tmp_path / "diffusion_pytorch_model.safetensors").is_file()
