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
    parser.addoption("--full", action="store_true", help="also run slow tests, and those that need Debian packages")
    parser.addoption("--gpu", action="store_true", help="run the ranks on GPUs with NCCL")


def pytest_configure(config):
    if config.getoption("--gpu"):
        os.environ.update(GRADTAP_TEST_GPU="1", DS_ACCELERATOR="cuda")
        importlib.import_module("tests.harness.ranks")  # before any engine
    else:
        os.environ["DS_ACCELERATOR"] = "cpu"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


# What runs on earlier releases of torch, beside the conformance suite: what depends most on torch's own code.
ON_EARLIER_TORCH = {
    "earlier_torch": "test_internals test_habits test_seeing_backward test_graphs test_pytorch_wrappers test_fsdp1 "
    "test_torchscript",
    "oldest_torch": "test_internals test_measure test_sketch test_one_process test_background",
}


def pytest_ignore_collect(collection_path, config):
    """The conformance suite runs everywhere, `only_NAME` in environment NAME, and the rest in `main`."""
    top = (collection_path.relative_to(config.rootpath).parts[1:] or ("conformance",))[0]
    if top == "gpu" and not config.getoption("--gpu"):
        return True
    if ENVIRONMENT in ON_EARLIER_TORCH and top != "conformance":
        return (
            None if collection_path.is_dir() or collection_path.stem in ON_EARLIER_TORCH[ENVIRONMENT].split() else True
        )
    if top == "conformance":
        # The newest Megatron's environment gets the reads and the edits alone. It lacks what the examples import.
        is_other = collection_path.match("test_*.py") and collection_path.stem not in ("test_reads", "test_edits")
        return True if ENVIRONMENT == "new_megatron" and is_other else None
    belongs = top.removeprefix("only_") if top.startswith("only_") else "main"
    return None if belongs == ENVIRONMENT else True


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("full")
    for mark in "long", "full":
        if not config.getoption(f"--{mark}"):
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(mark)])
            items[:] = [item for item in items if not item.get_closest_marker(mark)]
