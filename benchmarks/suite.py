"""Runs one suite, and prints its tables as they come."""

import argparse
import importlib
import multiprocessing
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor

import torch

from . import output
from .harness import Result


def results(name: str, options: argparse.Namespace) -> Iterable[Result]:
    torch.set_num_threads(options.threads)
    for result in importlib.import_module(f"{__package__}.{name}").run(options):
        print(output.table(result), flush=True)
        yield result


def _listed(name: str, options: argparse.Namespace) -> list[Result]:
    return [*results(name, options)]


def results_apart(name: str, options: argparse.Namespace) -> Iterable[Result]:
    """In a new process. What other suites leave on the heap would slow steps on small tensors."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_listed, name, options).result()
