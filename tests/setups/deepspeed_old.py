"""DeepSpeed 0.15.4 and 0.17.6, whichever is first on the path. They are read and edited after the last backward."""

import os

import deepspeed

from tests.setups.deepspeed import FP32_SUMS, setup

VERSION = deepspeed.__version__
assert VERSION in ("0.15.4", "0.17.6"), f"put an old DeepSpeed on PYTHONPATH: this is {VERSION}"
if VERSION == "0.15.4":  # it pickles its own classes into the checkpoints that the tests write
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"

LOSES_MIDDLE = {"accumulation": f"DeepSpeed {VERSION}, ZeRO-2 with offload: the middle micro-batch is lost"}
KEEPS_LAST = {"accumulation": "DeepSpeed 0.17.6, ZeRO-2: only the last micro-batch counts"}


def old(name, stage, precision="fp32", **options):
    lacks = frozenset({"late", "between"} if stage > 1 else {"late"})
    if VERSION == "0.17.6" and stage in (1, 2) and not options.get("offload"):
        lacks |= {"second"}  # the engine's backward fails on it
    if VERSION == "0.17.6" and precision == "bf16":
        lacks |= {"resume"}  # load_checkpoint raises an AttributeError of its own
    return setup(f"{VERSION}-{name}", stage, precision, ranks=2, lacks=lacks, **options)


SETUPS = [
    old("zero0", 0),
    old("zero1", 1),
    old(
        "zero1-bf16-fp32-sums",
        1,
        "bf16",
        engine="DeepSpeed BF16_Optimizer" if VERSION == "0.15.4" else None,
        **FP32_SUMS,
    ),
    old("zero2-fp16", 2, "fp16", faults=KEEPS_LAST if VERSION == "0.17.6" else {}),
    old("zero2-offload", 2, offload=True, faults=LOSES_MIDDLE),
    old("zero3", 3),
    old("zero3-offload", 3, offload=True),
]
