"""Real deepspeed.initialize jobs on a small GPT-2. Imports are slow, so one process runs many.

python -m tests.compat.jobs FOLDER JOB... [--stock] writes a report for each job to FOLDER.
"""

import argparse
import json
import os
from pathlib import Path

import torch

STEPS, BATCH, VOCABULARY = 8, 4, 4200
HALFWAY = STEPS // 2
SETTINGS = {
    "Adam": {"lr": 2e-3, "weight_decay": 0.1},
    "Lion": {"lr": 3e-4, "weight_decay": 0.1},
    "Lamb": {"lr": 2e-2, "weight_decay": 0.1},
}
OFFLOAD = {"stage": 2, "offload_optimizer": {"device": "cpu"}}


def zenflow(**options):
    intervals = {"select_strategy": "step", "select_interval": 4, "update_interval": 2}
    return {**OFFLOAD, "zenflow": {**intervals, "overlap_step": True, **options}}


def on_nvme(folder):
    place = {"device": "nvme", "nvme_path": str(folder / "swap")}
    return {
        "stage": 3,
        "offload_optimizer": place,
        "offload_param": {**place, "buffer_size": 2**20, "max_in_cpu": 0, "buffer_count": 8},
        "stage3_param_persistence_threshold": 0,
    }


def configuration(job, folder):
    name, zero = {
        "adam": ("Adam", {}),
        "lion": ("Lion", {}),
        "lamb": ("Lamb", {}),
        "offload_adam": ("Adam", OFFLOAD),
        "offload_lion": ("Lion", OFFLOAD),
        "offload_stage3": ("Adam", {**OFFLOAD, "stage": 3}),
        "ours_stage1": ("Adam", {"stage": 1}),
        "ours_stage2": ("Adam", {"stage": 2}),
        "nvme": ("Adam", on_nvme(folder)),
        "zenflow": ("Adam", zenflow()),
        "zenflow_warm_up": ("Adam", zenflow(full_warm_up_rounds=2)),
        "zenflow_sequential": ("Adam", zenflow(overlap_step=False)),
    }[job]
    if zero:  # the default buckets take gigabytes
        zero = {**zero, "reduce_bucket_size": 2**20, "allgather_bucket_size": 2**20}
    return {
        "train_micro_batch_size_per_gpu": BATCH // torch.distributed.get_world_size(),
        "optimizer": {"type": name, "params": SETTINGS[name]},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 1.0 if job == "offload_stage3" else 0.0,
        "bf16": {"enabled": job == "nvme"},
    }


def new_model(seed=0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    # The embedding is just over 1 MiB in bfloat16: DeepSpeed swaps nothing smaller.
    sizes = {"n_positions": 16, "n_embd": 128, "n_layer": 2, "n_head": 2}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, **tokens, use_cache=False))


def batch_of(step):
    return torch.randint(50, (BATCH, 16), generator=torch.Generator().manual_seed(step))


def unfused_losses(name, variant=None):
    """The same training without DeepSpeed or a kernel of ours.

    The variant "clipped" clips to a norm of 1, and "restarted" drops the optimizer's state halfway.
    """
    from torchops_ds._conformance import reference
    from torchops_ds._declarations import KERNELS

    model, losses = new_model(), []
    rule = getattr(reference, name)
    settings = reference.Hyperparameters(beta2=0.999, eps=1e-8, **SETTINGS[name.title()])
    for step in range(STEPS):
        if step == 0 or (step == HALFWAY and variant == "restarted"):
            start, moments = step, {p: [reference.exact(p).zero_()] * 2 for p in model.parameters()}
        loss = model(batch_of(step), labels=batch_of(step)).loss
        model.zero_grad()
        loss.backward()
        losses.append(loss.item())
        if variant == "clipped":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for p in model.parameters():
            states = moments[p][: len(KERNELS[rule.__name__].states)]
            result = rule(p.data.double(), p.grad.double(), states, step - start + 1, settings)
            p.data.copy_(result.param)
            moments[p] = result.states
    return {"losses": losses}


def train(job, folder, checkpoint=None):
    import deepspeed

    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model = new_model(seed=1 if checkpoint else 0)
    config, optimizer = configuration(job, folder), None
    if job.startswith("ours"):
        from torchops_ds.optim import FusedAdam

        options = {"cpu_offload": True, "offload_gradients": True}
        optimizer = FusedAdam(model.parameters(), **config.pop("optimizer")["params"], **options)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, model_parameters=model.parameters(), config=config
    )
    if checkpoint:
        engine.load_checkpoint(str(checkpoint))
    losses, ops = [], set()
    for step in range(HALFWAY if checkpoint else 0, STEPS):
        if step == HALFWAY and not checkpoint and job in ("adam", "offload_adam", "nvme"):
            engine.save_checkpoint(str(folder / "checkpoint"))
        tokens = batch_of(step).chunk(ranks)[rank]
        loss = engine(tokens, labels=tokens).loss
        engine.backward(loss)
        with torch.autograd.profiler.profile(enabled=step == STEPS - 1) as profile:
            engine.step()
        if profile:
            ops = {event.name for event in profile.function_events}
        total = loss.detach().float()
        torch.distributed.all_reduce(total)
        losses.append(total.item() / ranks)

    report = {
        "losses": losses,
        "ops": sorted(op.partition("::")[2] for op in ops if op.startswith("deepspeed::")),
        "swap_files": {
            str(path.relative_to(folder)): any(path.read_bytes())
            for path in folder.glob("swap/**/*.swp")
        },
    }
    if worker := getattr(engine.optimizer, "process", None):
        threads = Path(f"/proc/{worker.pid}/task").glob("*/comm")
        report["worker_threads"] = [path.read_text().strip() for path in threads]
        # Only the worker writes this copy, which starts as zeros.
        flat = engine.optimizer.optimizer.param_groups[0]["params"][0]
        report["stale_copy_written"] = bool(flat.stale_param.any())
        worker.kill()
        worker.join()
    engine.destroy()
    return report


def run_job(job, folder):
    """`job`, `job@checkpoint` to resume, or `unfused_NAME[_VARIANT]`."""
    name, _, checkpoint = job.partition("@")
    if name.startswith("unfused_"):
        return unfused_losses(*name.split("_")[1:])
    return train(name, folder, checkpoint)


def report_name(job):
    return job.partition("@")[0] + "_resumed" * ("@" in job)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="+")
    parser.add_argument("--stock", action="store_true")
    options = parser.parse_args()

    # Here and not on import, which a spawned worker would repeat.
    if not options.stock:
        import torchops_ds

        torchops_ds.compat.install()
    import deepspeed

    if options.stock:  # a minute of compiling, for an op that training does not use
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = (options.folder / "rendezvous").as_uri()
    deepspeed.init_distributed(
        "gloo", auto_mpi_discovery=False, init_method=store, rank=rank, world_size=ranks
    )
    cores = os.sched_getaffinity(0)
    for job in options.jobs:
        name = report_name(job)
        report = run_job(job, options.folder / name)
        os.sched_setaffinity(0, cores)  # ZenFlow narrows it
        if rank == 0:
            (options.folder / f"{name}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
