"""A pytest plugin that keeps one share of the tests that run on the device, and allows no skip."""

import importlib.util
import os
import re
import sys
import types
import unittest

import pytest

# Tests that need one of these, where it is missing, are left out and named.
OPTIONAL = ["accelerate", "deepspeed", "expecttest", "hypothesis", "matplotlib", "transformers"]
OPTIONAL += ["lightning", "omegaconf", "optimi", "peft", "timm", "bitsandbytes", "torchao", "trl"]
MISSING = [name for name in OPTIONAL if importlib.util.find_spec(name) is None]
LEFT_OUT = "left out for want of"
FAILURES = "TORCHOPS_DS_TEST_FAILURES"
"""A variable that names a file. Pytest itself prints no traceback before its last test has run."""


def pytest_configure():
    """Without expecttest, lose the tests that call it and not every test in their files."""

    def assert_expected_inline(*arguments, **options):
        raise ModuleNotFoundError("No module named 'expecttest'")

    if "expecttest" in MISSING:
        stand_in = sys.modules["expecttest"] = types.ModuleType("expecttest")
        stand_in.assert_expected_inline = assert_expected_inline
        stand_in.TestCase = unittest.TestCase  # torch's test helpers derive from it


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", help="I/N: every Nth test, from the Ith on")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def runs_on_the_device(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else []
        return device in [value for value in values if isinstance(value, str)]

    device = os.environ["TORCHOPS_DS_TEST_DEVICE"]
    first, count = map(int, config.getoption("share").split("/"))
    # Those that compile are slow, and those written for a GPU have the most to say.
    items.sort(key=lambda x: ("fresh_compiler" in x.fixturenames, "test_on_gpu" not in x.nodeid))
    items[:] = list(filter(runs_on_the_device, items))[first::count]


def _judge(report):
    missing = re.search(r"No module named '(\w+)", str(report.longrepr or ""))
    if missing and missing[1] in MISSING:
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 1, f"{LEFT_OUT} {missing[1]}: {report.nodeid}")
    elif report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure here: {report.longrepr[2]}"
    if report.failed and FAILURES in os.environ:
        with open(os.environ[FAILURES], "a") as failures:
            failures.write(f"===== {report.nodeid}\n{report.longreprtext}\n")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _judge((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _judge((yield))
