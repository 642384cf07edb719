"""Fine-tunes a diffusers UNet in bfloat16, beside an average of its weights.

python examples/image_model.py                                # Prodigy, on google/ddpm-cifar10-32
python examples/image_model.py --optimizer schedule-free --model tiny --steps 300
"""

import argparse
from typing import Any

import torch
from diffusers import DDPMScheduler, UNet2DModel
from language_model import compute_in_float32
from tqdm import trange

from torchops_ds.optim import FusedAdamWScheduleFree, FusedEMA, FusedProdigy

SMALL_STATE: dict[str, Any] = {"state_dtype": torch.int8, "extra_weight_bits": 8}


def load_unet(name: str) -> Any:
    if name != "tiny":
        return UNet2DModel.from_pretrained(name)
    blocks: Any = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    return UNet2DModel(16, block_out_channels=(32, 32), layers_per_block=1, **blocks)


def stripes(count: int, size: int) -> torch.Tensor:
    """Images that no pretrained model knows. Put your own here, with values from -1 to 1."""
    places = torch.cartesian_prod(*[torch.arange(float(size))] * 2).T
    waves = (torch.randn(count, 1, 2) @ places + 6 * torch.rand(count, 1, 1)).sin().sign()
    return (waves * (2 * torch.rand(count, 3, 1) - 1)).view(count, 3, size, size)


def noisy_batch(scheduler: Any, count: int, size: int, device: str) -> list[torch.Tensor]:
    images, times = stripes(count, size), torch.randint(len(scheduler), (count,))
    noise = torch.randn_like(images)
    return [x.to(device) for x in (scheduler.add_noise(images, noise, times), times, noise)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google/ddpm-cifar10-32", help="or 'tiny'")
    parser.add_argument("--optimizer", choices=["prodigy", "schedule-free"], default="prodigy")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", help="a folder for the averaged model, in float32")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    unet, scheduler = load_unet(options.model), DDPMScheduler()
    unet.to(device, torch.bfloat16, memory_format=torch.channels_last)
    size, names = unet.config.sample_size, {p: name for name, p in unet.named_parameters()}
    weights = torch.nn.ParameterList(names)
    if device == "cpu":
        compute_in_float32(unet)
        unet.time_embedding.register_forward_pre_hook(lambda _, inputs: inputs[0].float())

    def loss_of(noisy: torch.Tensor, times: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        predicted = unet(noisy if device == "cpu" else noisy.bfloat16(), times).sample
        return torch.nn.functional.mse_loss(predicted.float(), noise)

    optimizer: Any
    if options.optimizer == "prodigy":
        optimizer = FusedProdigy(
            weights, slice_p=11, use_bias_correction=True, max_grad_norm=1.0, **SMALL_STATE
        )
    else:
        optimizer = FusedAdamWScheduleFree(
            weights, 5e-4, warmup_steps=10, max_grad_norm=1.0, **SMALL_STATE
        )
        optimizer.train()
    ema = FusedEMA(weights)
    print(optimizer.explain())

    held_out = noisy_batch(scheduler, 32, size, device)
    with torch.no_grad():
        print(f"held-out loss before: {loss_of(*held_out):.4f}")
    for step in trange(options.steps, unit="step"):
        loss_of(*noisy_batch(scheduler, 4, size, device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        ema.decay = min(0.9999, (1 + step) / (10 + step))  # so that the first weights fade soon
        ema.update()

    if options.optimizer == "prodigy":
        print(f"Prodigy chose the rate {optimizer.param_groups[0]['d']:.1e}")
    else:
        optimizer.eval()
    with torch.no_grad():
        print(f"held-out loss after: {loss_of(*held_out):.4f}")
        with ema.applied():
            print(f"held-out loss of the average: {loss_of(*held_out):.4f}")
    if options.out:
        averages = ema.fp32_state_dict(weights, on_cpu=True).values()
        fresh = load_unet(options.model)
        fresh.load_state_dict(dict(zip(names.values(), averages, strict=True)))
        fresh.save_pretrained(options.out)


if __name__ == "__main__":
    main()
