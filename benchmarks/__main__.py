"""Runs the suites. A suite is a module with `run(options) -> Iterator[Result]`."""

import argparse
import importlib.util
from pathlib import Path

import torch

from . import output, suite

SUITES = [
    "headline",
    "optimizers",
    "host_cost",
    "launch_plan",
    "instructions",
    "launches",
    "vendor",
    "precision",
    "memory",
    "fitting",
    "under_trainer",
    "weights_on_host",
    "muon",
    "more_rules",
    "image_rules",
    "corners",
    "models",
    "compile_time",
    "compat",
    "zenflow",
    "first_step",
    "swapping",
    "swapped_adam",
]
ON_REQUEST: list[str] = ["gpu", "quality"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES + ON_REQUEST)}"
    )
    parser.add_argument("--only", default="", help="run the comparisons whose title has this text")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="results and scratch")
    options = parser.parse_args()
    if unknown := set(options.suites) - {*SUITES, *ON_REQUEST}:
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")

    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(options.threads)
    names, results = options.suites or SUITES, []
    for name in names:
        for result in (suite.results if len(names) == 1 else suite.results_apart)(name, options):
            results.append(result)
            output.write_json(results, options.out / "results.json")
    if not results:
        parser.error(f"no comparison has {options.only!r} in its title")
    if importlib.util.find_spec("matplotlib"):  # `make gpu-check` installs nothing
        output.write_chart(results, options.out / "results.png")
    print(f"Wrote the results to {options.out}")


if __name__ == "__main__":
    main()
