"""Which tests belong to this environment. GRADTAP_TEST_ENV names it; scripts/test sets that for each in turn."""

import importlib
import os

for name, value in {
    "OMP_NUM_THREADS": "1",  # forking is safe only while there is no thread pool
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "TOKENIZERS_PARALLELISM": "false",
}.items():
    os.environ[name] = value

import pytest  # noqa: E402

pytest.register_assert_rewrite("tests.harness")

ENVIRONMENT = os.environ.get("GRADTAP_TEST_ENV", "main")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the long tests")
    parser.addoption("--gpu", action="store_true", help="run the ranks on GPUs with NCCL")


def pytest_configure(config):
    if config.getoption("--gpu"):
        os.environ.update(GRADTAP_TEST_GPU="1", DS_ACCELERATOR="cuda")
        importlib.import_module("tests.harness.ranks")  # before any engine
    else:
        os.environ["DS_ACCELERATOR"] = "cpu"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_ignore_collect(collection_path, config):
    """The conformance suite runs everywhere, `only_NAME` in environment NAME, and the rest in `main`."""
    top = (collection_path.relative_to(config.rootpath).parts[1:] or ("conformance",))[0]
    if top == "conformance":
        # The newest Megatron's environment gets the reads and the edits alone. It lacks what the examples import.
        is_other = collection_path.match("test_*.py") and collection_path.stem not in ("test_reads", "test_edits")
        return True if ENVIRONMENT == "new_megatron" and is_other else None
    belongs = top.removeprefix("only_") if top.startswith("only_") else "main"
    return None if belongs == ENVIRONMENT else True


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
