"""The gallery's fault that takes an old release of DeepSpeed."""

from gallery.catalogue import FAULTS
from tests.cli.forked import check_fault_and_twin, checked, gallery_script, kinds
from tests.setups.deepspeed_old import VERSION


def test_the_lost_micro_batches_are_found_in_the_release_that_loses_them():
    name = "deepspeed_accumulation"
    if VERSION == "0.17.6":
        check_fault_and_twin(name, FAULTS[name])
    else:
        assert kinds(result := checked(gallery_script(name))) == [] and result.trial.steps == 3
