"""Which settings the installed DeepSpeed reads. The tests of the present and of the old releases share this."""

import dataclasses

from deepspeed.runtime.config import DeepSpeedConfig

from gradtap.engines.deepspeed.settings import SECTIONS, TOP


class Noting(dict):
    """A part of a config that notes which keys it is asked for."""

    def __init__(self, **values):
        super().__init__(values)
        self.asked = set()

    def __copy__(self):
        return self

    def __contains__(self, key):
        self.asked.add(key)
        return super().__contains__(key)

    def get(self, key, default=None):
        return self[key] if key in self else default  # noqa: SIM401 - this is what notes the key

    def keys(self):
        return self


def check_classes():
    """Each setting is in exactly one class."""
    sections = {key: Noting() for key in ("bf16", "torch_autocast", "data_types")} | {"fp16": Noting(enabled=True)}
    offload = {"stage": 3, "offload_param": {}, "offload_optimizer": {}}
    top = Noting(train_batch_size=1, zero_optimization=offload, **sections)
    config = DeepSpeedConfig(top)
    assert {"gradient_clipping", "optimizer", "tensorboard"} <= top.asked
    found = {TOP.owner: TOP.unclassified(sorted(top.asked))}
    for section in SECTIONS:
        if (parsed := section.parsed(config)) is None:
            names = config.pipeline if section.key == "pipeline" else sections.get(section.key, Noting()).asked
        elif dataclasses.is_dataclass(parsed):
            names = [field.name for field in dataclasses.fields(parsed) if field.init]
        else:
            names = type(parsed).model_fields
        assert names or section.key not in top.asked, f"no setting was found in {section.key}"
        found[section.key] = section.settings.unclassified(names)
    assert {owner: names for owner, names in found.items() if names} == {}
    for settings in (TOP, *(section.settings for section in SECTIONS)):
        names = [*settings.followed.split(), *settings.harmless.split(), *settings.refused]
        assert len(names) == len(set(names))
