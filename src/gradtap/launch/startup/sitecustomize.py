"""Python imports this on starting, in every process under `gradtap run` or `gradtap check`.

Most of those never train, so it imports nothing heavy. It waits for the libraries to be imported, marks the methods
with which training begins, and loads gradtap when one of them is called.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(__file__)  # noqa: PTH120 - pathlib takes longer to import than all the rest

# By module: its functions and methods, each with the events in session/ that is told of first.
_MARKS = {
    "torch.distributed.distributed_c10d": {"init_process_group": "ranks_joined"},
    "torch.amp.grad_scaler": {
        "GradScaler.step": "scaler_steps",
        "GradScaler.unscale_": "scaler_unscales",
        "GradScaler.scale": "loss_scaled",
    },
    "torch.distributed.fsdp.sharded_grad_scaler": {
        "ShardedGradScaler.scale": "loss_scaled",
        "ShardedGradScaler.unscale_": "scaler_unscales",
    },
    "torch.distributed.pipelining.schedules": {
        "PipelineScheduleSingle.step": "schedule_steps",
        "PipelineScheduleMulti.step": "schedule_steps",
    },
    "torch.distributed.checkpoint.default_planner": {"DefaultLoadPlanner.set_up_planner": "checkpoint_loads"},
    "torch.optim.optimizer": {"Optimizer.__init__": "optimizer_made", "Optimizer.__setstate__": "optimizer_restored"},
    "torch.autograd": {"backward": "backward_ended backward_begins"},
    "transformers.trainer": {"Trainer.train": "trainer_starts"},
    "lightning.pytorch.loops.fit_loop": {"_FitLoop.run": "fit_loop_starts"},
    "pytorch_lightning.loops.fit_loop": {"_FitLoop.run": "fit_loop_starts"},
    "deepspeed.runtime.engine": {
        "DeepSpeedEngine.__init__": "deepspeed_made",
        "DeepSpeedEngine.forward": "deepspeed_called",
        "DeepSpeedEngine.backward": "deepspeed_trains",
        "DeepSpeedEngine.step": "deepspeed_trains",
    },
    "deepspeed.runtime.pipe.engine": {"PipelineEngine.train_batch": "deepspeed_trains"},
    "colossalai.booster.booster": {"Booster.boost": "boosted"},
    "megatron.core.optimizer.optimizer": {
        "MegatronOptimizer.__init__": "megatron_optimizer_made",
        "ChainedOptimizer.__init__": "megatron_optimizer_made",
    },
    "megatron.core.distributed.data_parallel_base": {"_BaseDataParallel.forward": "megatron_forward"},
    "megatron.core.pipeline_parallel.schedules": {
        "forward_backward_no_pipelining": "megatron_trains",
        "forward_backward_pipelining_with_interleaving": "megatron_trains",
        "forward_backward_pipelining_without_interleaving": "megatron_trains",
    },
}

# By module: what opens a file outside Python, to write it or to read it.
_WRITERS = {
    "torch.serialization": "save",
    "torch.export": "save",
    "torch.autograd.profiler": "profile.export_chrome_trace",
    "torch.jit._script": "RecursiveScriptModule.save ScriptModule.save ScriptFunction.save "
    "RecursiveScriptModule._save_for_lite_interpreter ScriptModule._save_for_lite_interpreter",
    "torch.package.package_exporter": "PackageExporter.__init__",
    "safetensors": "serialize_file",
    "tokenizers": "Tokenizer.save",
    "pandas.io.parquet": "to_parquet",
    "pyarrow.parquet.core": "ParquetWriter.__init__",
}
_FOLDER_WRITERS = {"tokenizers": "models.Model.save", "pyarrow.dataset": "write_dataset"}
_READERS = {
    "torch.serialization": "load",
    "torch.export": "load",
    "torch.jit._serialization": "load",
    "safetensors": "safe_open",
    "pandas.io.parquet": "read_parquet",
    "tokenizers": "Tokenizer.from_file",
    "pyarrow": "memory_map",
    "pyarrow.parquet.core": "read_table",
}
_OPENERS = {"h5py._hl.files": "File.__init__"}
_MAPPERS = {"numpy": "memmap.__new__"}

# By module: functions, each with what to wrap it in. Only a trial has any.
_WRAPS: dict[str, dict[str, Callable[..., Any]]] = {}

# These are told of afterwards, with the result as their first argument.
_AFTERWARDS = ("ranks_joined", "backward_ended", "deepspeed_made", "boosted", "checkpoint_loads")


# The worker, once it has been started. The compiler would warn of a `functools.cache` that it meets.
_WORKER: list[Callable[..., None] | None] = []


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"gradtap run: {message}", file=sys.stderr)


def _start_worker() -> Callable[..., None] | None:
    try:
        if importlib.util.find_spec("gradtap") is None:  # the command's Python is not ours: lend it this one package
            home = _HERE.rsplit(os.sep, 3)[0]
            spec: Any = importlib.machinery.PathFinder.find_spec("gradtap", [home])
            sys.modules["gradtap"] = package = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(package)
        handle: Callable[..., None] | None = importlib.import_module("gradtap.session.worker").start()
        return handle
    except Exception as error:
        _say(f"not watching, since {sys.executable} cannot import gradtap: {error}")
        return None


def _tell(event: str, /, *args: object, **kwargs: object) -> None:
    if not _WORKER:
        _WORKER.append(_start_worker())
    if handle := _WORKER[0]:
        handle(event, *args, **kwargs)


def _mark(owner: Any, name: str, event: str) -> None:
    original = getattr(owner, name)

    def before_function(*args: object, **kwargs: object) -> object:
        _tell(event, *args, **kwargs)
        return original(*args, **kwargs)

    def before_method(self: object, /, *args: object, **kwargs: object) -> object:
        before = vars(self).get(name)
        _tell(event, self, *args, **kwargs)
        if vars(self).get(name) is not before and getattr(type(self), name) is before_method:
            return getattr(self, name)(*args, **kwargs)  # attaching has hooked this very method
        return original(self, *args, **kwargs)

    def afterwards(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        _tell(event, result, *args, **kwargs)
        return result

    marked: Any = afterwards if event in _AFTERWARDS else before_method if isinstance(owner, type) else before_function
    setattr(owner, name, functools.wraps(original)(marked))


def _find(module: ModuleType, path: str) -> tuple[Any, str]:
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, module), name


def _imported(module: ModuleType) -> None:
    try:
        if module.__name__ == "torch.optim.optimizer":
            module.register_optimizer_step_pre_hook(lambda optimizer, *_: _tell("optimizer_steps", optimizer))
        for path, events in _MARKS.get(module.__name__, {}).items():
            for event in events.split():
                _mark(*_find(module, path), event)
        for path, wrap in _WRAPS.get(module.__name__, {}).items():
            owner, name = _find(module, path)
            wrapped = wrap(getattr(owner, name))
            is_static = any(type(vars(base).get(name)) is staticmethod for base in getattr(owner, "__mro__", ()))
            setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)
    except (AttributeError, TypeError) as error:  # A compiled class may refuse to be changed.
        _say(f"this release of {module.__name__} is not known: {error}")


def _load(name: str) -> Any:
    """One of the modules beside this folder that need neither gradtap nor torch."""
    spec = importlib.machinery.ModuleSpec("gradtap_launch", None)
    spec.submodule_search_locations = [f"{_HERE}/.."]
    sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{spec.name}.{name}")


def _begin_trial(command: Any) -> None:
    def note_crash(kind: type[BaseException], error: BaseException, trace: Any, hook: Any = sys.excepthook) -> None:
        """A launcher ends with an error of its own, which does not say what its workers raised."""
        hook(kind, error, trace)
        command.send(f"crash-{time.time_ns()}", f"{kind.__name__}: {error}"[:2000].encode(errors="replace"))

    def without_run(init: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(init)(lambda *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"}))

    if folder := command.orders["stacks"]:
        _WRAPS["torch.distributed.distributed_c10d"] = {"init_process_group": _load("dumps").Dumps(folder).joining}
    protection = _load("files.protection").Protection(command.orders["files"] or command.variable)
    sys.excepthook = note_crash
    protection.install()
    files = protection.libraries
    if command.orders["attaches"]:
        files.silence_trackers()
        _WRAPS["wandb"] = {"init": without_run}
    else:  # A model's factory trains nothing, and may need a tracker's registry.
        _MARKS.clear()
    for table, wrap in (
        (_WRITERS, files.saving),
        (_FOLDER_WRITERS, files.saving_into),
        (_READERS, files.loading),
        (_OPENERS, files.opening),
        (_MAPPERS, files.mapping),
        ({"torch": "from_file UntypedStorage.from_file"}, files.sharing),
        ({"sqlite3.dbapi2": "connect"}, files.connecting),
        ({"torch.utils.cpp_extension": "load load_inline"}, files.building),
    ):
        for module, paths in table.items():
            _WRAPS.setdefault(module, {}).update(dict.fromkeys(paths.split(), wrap))


class _Finder:
    """Lets the other finders find a module, and looks at it once it has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _MARKS and name not in _WRAPS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return getattr(self._loader, name)  # type: ignore[no-any-return]

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _imported(module)


def _run_the_next_sitecustomize() -> None:
    """Python imports only the first on the path, so the user's own would be lost."""
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


if _orders := [value for name, value in os.environ.items() if name.startswith("PYTHON_GRADTAP_")]:
    _may_be_trial = any(b'"trial": true'.hex() in value for value in _orders)  # Asking the command takes a moment.
    if _may_be_trial and (_command := _load("client").command()) and _command.orders["trial"]:
        _begin_trial(_command)
    sys.meta_path.insert(0, _Finder())
    for _name in (_MARKS.keys() | _WRAPS.keys()) & sys.modules.keys():  # a .pth file may have imported some already
        _imported(sys.modules[_name])
_run_the_next_sitecustomize()
