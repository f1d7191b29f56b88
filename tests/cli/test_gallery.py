"""Each fault of the gallery is found, with its kind, and its twin gets no finding."""

import pytest
import torch.distributed.fsdp.sharded_grad_scaler
import torch.distributed.pipelining
import torch.distributed.tensor.parallel  # noqa: F401 - imports, once, what each rank would

from gallery.catalogue import FAULTS
from tests.cli.forked import check_fault_and_twin


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=pytest.mark.quick if name in ("forward_on_module", "mean_of_means") else pytest.mark.full
        )
        for name, fault in FAULTS.items()
        if "==" not in fault.needs
    ],
)
def test_the_fault_is_found_and_its_twin_is_sound(name):
    if FAULTS[name].needs == "deepspeed":
        import tests.setups.deepspeed  # noqa: F401
    if FAULTS[name].needs == "transformers":
        from transformers import MT5ForConditionalGeneration, Trainer  # noqa: F401
    check_fault_and_twin(name, FAULTS[name])
