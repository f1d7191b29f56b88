"""The gallery's fault that takes an old release of DeepSpeed."""

import pytest

from gallery.catalogue import FAULTS
from tests.cli.forked import check_fault_and_twin, checked, gallery_script, kinds
from tests.cli.trials import CONFIGS, command
from tests.setups.deepspeed_old import VERSION


def test_the_lost_micro_batches_are_found_in_the_release_that_loses_them():
    name = "deepspeed_accumulation"
    if VERSION == "0.17.6":
        check_fault_and_twin(name, FAULTS[name])
    else:
        assert kinds(result := checked(gallery_script(name))) == [] and result.trial.steps == 3


@pytest.mark.long
def test_a_config_with_offload_loses_some_in_both_releases():
    status, out, _ = command("check", "--config", CONFIGS / "zero2_offload.json", "--ranks", 2)
    assert out.startswith(f"DeepSpeed ZeRO-2 {VERSION}") and status == 1, out
    assert "FINDING: only micro-batches 1, 8 of 8 count\n" in out, out
