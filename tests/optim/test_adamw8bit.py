"""`AdamW8bit` beside bitsandbytes' class of that name."""

import inspect
import io

import pytest
import torch

from tests.support.steps import assert_same_bits
from tests.support.training import give_grads, snapshot, through_a_file, train
from torchops_ds.optim import AdamW8bit, FusedAdamW

from .test_peer_checkpoints import parameters, their_run


def test_it_has_their_signature_and_takes_no_more_bytes():
    theirs = pytest.importorskip("bitsandbytes.optim").AdamW8bit
    ours, their_own = (inspect.signature(each).parameters.values() for each in (AdamW8bit, theirs))
    described = [[(p.name, p.default) for p in each] for each in (ours, their_own)]
    assert described[0][: len(described[1])] == described[1]

    def bytes_of(kind):
        states = train(kind(parameters()), [0]).state.values()
        arrays = [x for s in states for key, x in s.items() if "qmap" not in key and key != "step"]
        return sum(array.nbytes for array in arrays)

    assert 0.98 * bytes_of(theirs) < bytes_of(AdamW8bit) <= bytes_of(theirs)


@pytest.mark.parametrize("store", [{}, {"cpu_offload": True}], ids=len)
@pytest.mark.parametrize("amsgrad", [False, True])
def test_it_is_fused_adamw_with_float32_state_for_small_tensors(device, prepare, amsgrad, store):
    ours, (a, small, b) = (
        [p.detach().to(device) for p in parameters(torch.bfloat16)] for _ in "12"
    )
    groups = [{"params": [a]}, {"params": [small], "state_dtype": torch.float32}, {"params": [b]}]
    options = {"amsgrad": amsgrad, "rounding_seed": 0, **store}
    twin = FusedAdamW(groups, state_dtype=torch.int8, **options)
    optimizer = train(prepare(AdamW8bit(ours, **options)), [0])
    optimizer.load_state_dict(through_a_file(optimizer))
    assert_same_bits(snapshot(train(optimizer, [1])), snapshot(train(twin, [0, 1])))


def test_their_run_goes_on():
    file, _, before, after = their_run("bitsandbytes")
    optimizer = AdamW8bit(params := [torch.nn.Parameter(x.clone()) for x in before])
    optimizer.load_state_dict(torch.load(io.BytesIO(file)))
    give_grads(params, 5)
    optimizer.step()
    assert ["exp_avg_codes" in optimizer.state[p] for p in params] == [True, False, True]
    for ours, old, theirs in zip(params, before, after, strict=True):
        assert (ours - theirs).norm() < 0.04 * (theirs - old).norm()


@pytest.mark.parametrize(
    ("options", "way_out"),
    [
        ({"is_paged": True}, "cpu_offload=True"),
        ({"optim_bits": 16}, "FusedAdamW"),
        ({"args": object()}, "as a keyword"),
        ({"percentile_clipping": 5}, "max_grad_norm"),
        ({"min_8bit_size": -1}, "a number >= 0"),
    ],
)
def test_what_we_cannot_honour_is_refused_with_the_way_out(options, way_out):
    with pytest.raises(ValueError, match=f"AdamW8bit: {min(options)}: .*{way_out}"):
        AdamW8bit(parameters(), **options)
