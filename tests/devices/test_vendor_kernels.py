"""Another package's kernels and definitions, before and after ours."""

import pytest

from . import vendors
from .vendors import MARK, lion_on, load

TOY, NATIVE, OURS = "examples.toy_device", "examples.toy_device.native", "torchops_ds"


@pytest.mark.parametrize(
    "order", [(NATIVE, OURS), (OURS, NATIVE)], ids=["theirs first", "ours first"]
)
def test_a_cpp_kernel_wins(fresh_process, order):
    fresh_process.run(load, *order)
    # Each kernel refuses in words of its own. The type of the vendor's error is torch's choice.
    with pytest.raises((ValueError, RuntimeError), match="expected a floating dtype"):
        fresh_process.run(vendors.norm_of, [3, 4], "toy")
    with pytest.raises(ValueError, match="got int64"):
        fresh_process.run(vendors.norm_of, [3, 4], "cpu")
    assert fresh_process.run(vendors.norm_of, [3.0, 4.0], "toy") == 5
    assert fresh_process.run(lion_on, "toy") == 0.5


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_python_kernel_wins(fresh_process, ours_first):
    fresh_process.run(load, TOY)
    if ours_first:
        fresh_process.run(load, OURS)
        assert fresh_process.run(lion_on, "toy") == 0.5
    fresh_process.run(vendors.register_lion, "PrivateUse1")
    fresh_process.run(load, OURS)
    assert [fresh_process.run(lion_on, device) for device in ("toy", "cpu")] == [MARK, 0.5]


@pytest.mark.parametrize(
    ("key", "on_toy", "on_cpu"),
    [
        (None, 0.5, 0.5),
        ("PrivateUse1", MARK, 0.5),
        ("CPU", 0.5, MARK),
        ("CompositeExplicitAutograd", MARK, 0.5),
        ("CompositeImplicitAutograd", MARK, 0.5),
    ],
)
def test_an_equal_definition_is_adopted_with_its_kernel(fresh_process, key, on_toy, on_cpu):
    fresh_process.run(vendors.define_lion)
    if key:
        fresh_process.run(vendors.register_lion, key)
    fresh_process.run(load, TOY, OURS)
    assert [fresh_process.run(lion_on, device) for device in ("toy", "cpu")] == [on_toy, on_cpu]


def test_a_definition_with_int_for_symint_is_adopted(fresh_process):
    fresh_process.run(vendors.define_lion, vendors.SCHEMA.replace("SymInt", "int"))
    fresh_process.run(load, TOY, OURS)
    assert [fresh_process.run(lion_on, device) for device in ("toy", "cpu")] == [0.5, 0.5]


def test_a_custom_op_of_the_same_schema_is_adopted(fresh_process):
    fresh_process.run(vendors.define_lion_as_custom_op)
    fresh_process.run(load, TOY, OURS)
    assert [fresh_process.run(lion_on, device) for device in ("toy", "cpu")] == [MARK, 0.5]


@pytest.mark.parametrize(
    "schema",
    [
        vendors.SCHEMA.replace("float lr", "Tensor lr"),
        vendors.SCHEMA.replace("Tensor(b!)", "Tensor"),
        "swap_wait(int handle) -> ()",
    ],
    ids=["a type", "a mutation", "a swap op"],
)
def test_a_different_definition_is_an_import_error_each_time(fresh_process, schema):
    fresh_process.run(vendors.define_lion, schema)
    name = schema.partition("(")[0]
    for _ in range(2):
        with pytest.raises(ImportError, match=f"cannot define torch.ops.deepspeed.{name}: another"):
            fresh_process.run(load, OURS)
