"""`check --resumed` on the newest Megatron Core's checkpoints."""

import pytest

from tests.cli.forked import kinds
from tests.conformance import test_unmodified
from tests.only_megatron.test_resumed import (  # noqa: F401
    gpt,
    resume,
    test_a_checkpoint_resumes_on_other_ranks,
    test_torchs_adam_gets_one_count_for_all_parameters,
)
from tests.setups.megatron_new import SETUPS


@pytest.mark.parametrize("setup", SETUPS, ids=repr)
def test_muon_resumes(setup, tmp_path, monkeypatch):
    test_unmodified.test_the_engines_own_checkpoint_resumes(setup, tmp_path, monkeypatch)


def test_groups_keep_their_own_rates(tmp_path):
    result = resume(tmp_path, gpt({"groups": 2}))
    assert kinds(result) == [] and result.resume.steps == 2, result
