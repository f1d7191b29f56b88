"""The conformance suite's reads on further set-ups, and those of its other tests in which each could differ."""

import pytest

from tests.conformance import test_edits, test_late, test_reads
from tests.setups import run_variant
from tests.setups.megatron_parallel import VARIANTS

pytestmark = pytest.mark.long


@pytest.mark.parametrize("setup", VARIANTS, ids=repr)
def test_reading(setup):
    test_reads.test_reads_match_one_process(setup)


@pytest.mark.parametrize(
    ("name", "test"),
    [
        ("experts-distributed", test_edits.test_edits_reach_the_update),
        ("experts-folded", test_edits.test_weight_edits_reach_master_and_working_copy),
        ("context", test_edits.test_edits_reach_the_update),
        ("fsdp-bf16", test_edits.test_two_losses),
        ("fsdp-bf16", test_late.test_late_gradients_train_as_ordinary_ones),
        ("fsdp-gradients-bf16", test_edits.test_edits_reach_the_update),
        ("fsdp-gradients-bf16", test_edits.test_weight_edits_reach_master_and_working_copy),
        ("hsdp", test_edits.test_edits_between_micro_batches),
        ("fsdp-experts", test_edits.test_weight_edits_reach_master_and_working_copy),
    ],
)
def test_editing(name, test, request):
    run_variant(test, name, VARIANTS, request)
