"""The conformance suite's reads on further set-ups, and those of its other tests in which each could differ."""

import pytest

from tests.conformance import test_edits, test_reads
from tests.setups import run_variant
from tests.setups.megatron_new import VARIANTS

pytestmark = pytest.mark.long


@pytest.mark.parametrize("setup", VARIANTS, ids=repr)
def test_reading(setup):
    test_reads.test_reads_match_one_process(setup)


@pytest.mark.parametrize(
    ("name", "test"),
    [
        ("muon-compact", test_edits.test_edits_reach_the_update),
        ("muon-compact", test_edits.test_weight_edits_reach_master_and_working_copy),
        ("fsdp", test_edits.test_weight_edits_reach_master_and_working_copy),
        ("fsdp", test_edits.test_skip_step),
        ("hsdp-bf16", test_edits.test_weight_edits_reach_master_and_working_copy),
        ("fsdp-experts", test_edits.test_edits_between_micro_batches),
        ("in-fp32", test_edits.test_edits_reach_the_update),
    ],
)
def test_editing(name, test, request):
    run_variant(test, name, VARIANTS, request)
