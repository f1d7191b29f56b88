"""`gradtap check --` leaves every file that existed as it was."""

import contextlib
import json
import os
import signal
import sqlite3
import sys
import tempfile
import time

import h5py
import pytest

from gradtap import cli
from gradtap.launch import supervision

SCRIPT = """
import bz2, contextlib, glob, io, os, pathlib, pickle, shutil, sqlite3, tempfile
import h5py, numpy, pandas, pyarrow.parquet, tokenizers, torch, wandb, gradtap
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.utils.tensorboard import SummaryWriter

class Twice(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: 2 * x)

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
gradtap.watch(gradtap.attach(model, optimizer), "log")
assert wandb.init(mode="offline").disabled
board = SummaryWriter("board")
SummaryWriter("board.tmp").close()
os.rename("board.tmp", "finished")

os.replace("last.pt", "previous.pt")
torch.save(model.state_dict(), "last.pt")
assert list(torch.load("last.pt")) == ["weight", "bias"]
torch.save(obj=1, f=pathlib.Path("link.pt"))
save_file(model.state_dict(), "model.safetensors")
assert list(load_file("model.safetensors")) and list(torch.load("last.pt", mmap=True))
dcp.save(model.state_dict(), checkpoint_id="sharded")
torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), "best.pt2")
with torch.profiler.profile() as profile:
    torch.ones(1)
profile.export_chrome_trace("trace.json")
for mode, names in ("a", ["a", "old"]), ("r+", ["a", "old", "r+"]), ("w", ["w"]):
    with h5py.File("features.h5", mode) as file:
        file[mode] = 1
    with h5py.File(name=pathlib.Path("features.h5")) as file:
        assert list(file) == names
for count, name in enumerate(["a study?.db", pathlib.Path("a study?.db"), "file:a%20study%3F.db?mode=rw"], 2):
    with sqlite3.connect(name, uri=count == 4) as study:
        study.execute("insert into trials values (1)")
        assert study.execute("select count(*) from trials").fetchone() == (count,)
sqlite3.connect(":memory:").execute("create table trials (loss)")
tokenizers.Tokenizer(tokenizers.models.BPE()).save("tokenizer.json")
pandas.DataFrame({"loss": [1.0]}).to_parquet("losses.parquet")
assert pyarrow.parquet.read_table("losses.parquet") and pyarrow.memory_map("losses.parquet").size() > 8
assert tokenizers.Tokenizer.from_file("tokenizer.json").from_file("tokenizer.json")
assert tokenizers.ByteLevelBPETokenizer().save_model("words") == ["words/vocab.json", "words/merges.txt"]
assert open("words/vocab.json").read() == "{}"
parts = {"partition_cols": ["p"], "existing_data_behavior": "delete_matching", "basename_template": "{i}.parquet"}
pandas.DataFrame({"loss": [1.0], "p": [0]}).to_parquet("parts", **parts)
os.rename("newest", "older")
os.mkdir("newest")
pathlib.Path("newest/a.pt").write_text("new")
assert open("older/a.pt").read() == open("older/link.pt").read() == "precious"
assert [one.stat().st_size for one in os.scandir("newest")] == [3]
with open("older/a.pt", "a") as file:
    file.write("!")
assert (open("older/a.pt").read(), open("newest/a.pt").read()) == ("precious!", "new")
torch.from_file("mapped.bin", shared=True, size=2).fill_(3)
torch.UntypedStorage().from_file("mapped.bin", True, 8)[:4] = 0
assert torch.from_file("mapped.bin", size=2).tolist() == [0, 3]
assert numpy.memmap("private.bin").sum() and os.stat("private.bin").st_mode % 64 == 0
with contextlib.suppress(OSError):
    os.rmdir("old")
os.rename("old/a", "old/moved")
assert os.listdir("old") == ["moved"] and open("old/moved/b.pt").read() == "precious"
os.rename("old/moved", "old/a")
os.remove("old/a/b.pt")
assert not (glob.glob("old/a/*") or list(pathlib.Path("old").rglob("*.pt")) or os.path.exists("old/a/b.pt"))
shutil.rmtree("old")
assert not os.access("old", os.R_OK) and "old" not in os.listdir()
os.makedirs("old")
assert os.listdir("old") == [] and not any("gradtap" in name for name in os.listdir())
os.remove("latest")
os.symlink("sharded", "latest")
assert os.readlink("latest") == "sharded" and os.path.getsize("latest/.metadata") > len("precious")
assert all(one.path.startswith("latest/") for one in os.scandir("latest"))
with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
    file.write("mine")
os.replace(file.name, "state.json")
with open("notes.txt", "a") as file:
    file.write(" more")
assert (pathlib.Path("notes.txt").read_text(), open("state.json").read()) == ("precious more", "mine")
with io.FileIO(file="raw.bin", mode="a") as file:
    file.write(b"!")
assert io.FileIO("raw.bin").read() == b"precious!" and isinstance(open("raw.bin", "rb").raw, io.FileIO)
os.close(os.open("raw.bin", os.O_WRONLY | os.O_TRUNC))
shutil.copy("notes.txt", "copy.txt")
shutil.copy2("notes.txt", "best.pt")
pathlib.Path("raw.bin").touch()
bz2.open("copy.txt", "wb").close()
os.link("last.pt", "hard.pt")
open("hard.pt", "w").close()
for _ in range(2):
    os.remove("link.pt")
    os.symlink("hard.pt", "link.pt")
os.remove("hard.pt")
os.remove("link.pt")
torch.save(2, "link.pt")
assert torch.load("link.pt") == 2 and not os.path.islink("link.pt")
shutil.move("log", "log.bak")
assert os.listdir("log.bak") and pickle.loads(pickle.dumps([open, os.remove])) == [open, os.remove]
os.mkdir("staged")
pathlib.Path("staged/.metadata").write_text("staged")
shutil.rmtree("sharded")
os.rename("staged", "sharded")
assert open("sharded/.metadata").read() == "staged"
os.makedirs("fresh/deep")
pathlib.Path("fresh/deep/a.txt").write_text("1")
pathlib.Path("fresh/deep/a.txt").write_text("2")
os.makedirs(entry := "kernels/" + "A2" * 26)  # as Triton names those of its cache
pathlib.Path(entry, "kernel.ptx").touch()
pathlib.Path("gone.txt").touch()
os.remove("gone.txt")
for step in range(100):
    if step == 3:  # A probe of the custom function follows.
        os.mkdir("late")
        torch.save(model.state_dict(), "late/spoilt.pt")
    Twice.apply(model(torch.randn(3, 4))).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    board.add_scalar("step", step, step)
"""
PRECIOUS = """
    last.pt previous.pt best.pt model.safetensors sharded/.metadata sharded/__0_0.distcp old/a/b.pt state.json
    notes.txt raw.bin copy.txt best.pt2 tokenizer.json losses.parquet words/vocab.json words/merges.txt
    parts/p=0/0.parquet newest/a.pt private.bin trace.json mapped.bin
"""


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_no_file_is_changed_and_the_new_ones_are_listed(tmp_path, monkeypatch, capfd):
    for name in PRECIOUS.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("precious")
    (tmp_path / "newest" / "link.pt").symlink_to("a.pt")
    (tmp_path / "private.bin").chmod(0o600)
    (tmp_path / "link.pt").symlink_to("best.pt")
    (tmp_path / "latest").symlink_to("old")
    (tmp_path / "log").mkdir()
    (tmp_path / "log" / "gradients.jsonl").write_text('{"format":"gradtap.gradients","version":1}\n')
    with h5py.File(tmp_path / "features.h5", "w") as file:
        file["old"] = 0
    study = sqlite3.connect(tmp_path / "a study?.db")  # It stays open, so its rows are in the write-ahead log alone.
    study.executescript("pragma journal_mode=wal; create table trials (loss); insert into trials values (0)")
    before = contents(tmp_path)
    monkeypatch.chdir(tmp_path)
    status = cli.main(["check", "--json", "--", sys.executable, "-c", SCRIPT])
    out, err = capfd.readouterr()
    assert (status, json.loads(out)["audited_steps"]) == (0, 3), err
    after, new = contents(tmp_path), tmp_path / "fresh" / "deep" / "a.txt"
    del after[tmp_path / "kernels" / ("A2" * 26) / "kernel.ptx"]
    assert after.pop(new)[0] == b"2" and after == before and (tmp_path / "latest").readlink().name == "old"
    assert json.loads(out)["new_files"] == [str(new)] and not (tmp_path / "log.bak").exists()
    assert "custom backwards match their forwards" in json.loads(out)["passed"] and not (tmp_path / "late").exists()


@pytest.mark.parametrize("project", [".cache/project", "tmp.1234"])
def test_new_files_are_listed_in_a_project_that_lies_among_caches(project, tmp_path, monkeypatch, capfd):
    (here := tmp_path / project).mkdir(parents=True)
    monkeypatch.chdir(here)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    script = "import os, tempfile; os.mkdir('.cache'), open('.cache/a', 'w'), open('a', 'w'), tempfile.mkstemp()"
    cli.main(["check", "--json", "--", sys.executable, "-c", script])
    assert json.loads(capfd.readouterr().out)["new_files"] == [str(here / "a")]


INTERRUPTED = """
import gc, os, signal, shutil
def save(*_, name="by-handler"):
    with open(name, "w") as file:
        file.write("new")
class Logger:
    def __del__(self):
        save(name="by-finalizer")
def interrupted(*arguments, copy=shutil.copyfile):
    signal.raise_signal(signal.SIGUSR1)
    logger = Logger()
    logger.cycle, logger = logger, None
    [[] for _ in range(10_000)]
    return copy(*arguments)
shutil.copyfile = interrupted
assert signal.signal(signal.SIGUSR1, save) is signal.SIG_DFL and signal.getsignal(signal.SIGUSR1) is save
open("appended", "a").close()
assert gc.isenabled() and not gc.callbacks  # A handler that runs inside a callback loses its exception.
gc.collect()
print("seen", open("by-handler").read(), open("by-finalizer").read())
"""


def test_a_handler_and_a_finalizer_in_the_middle_of_an_open_change_no_file(tmp_path, monkeypatch, capfd):
    for name in "appended", "by-handler", "by-finalizer":
        (tmp_path / name).write_text("precious")
    before = contents(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert cli.main(["check", "--timeout", "30", "--", sys.executable, "-c", INTERRUPTED]) == 2
    assert "seen new new" in capfd.readouterr().err and contents(tmp_path) == before


@contextlib.contextmanager
def in_a_fork(action):
    """Yields the process, and its standard error. That ends once all that it has started has."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.dup2(writing, 2)
            action()
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading) as output:  # noqa: PTH123
        yield pid, output
    os.waitpid(pid, 0)


@pytest.fixture
def precious(tmp_path, monkeypatch):
    """A working directory with a checkpoint. It holds the temporary files too."""
    (tmp_path / "last.pt").write_text("precious")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return contents(tmp_path)


@pytest.mark.parametrize("numbers", [[signal.SIGKILL], [signal.SIGTERM] * 200], ids=["killed", "again and again"])
def test_a_job_that_has_not_begun_to_train_ends_with_check(numbers, precious, tmp_path):
    line = f"""{sys.executable} -c 'open("last.pt", "w")'; echo; sleep 60; echo it went on"""
    with in_a_fork(lambda: cli.main(["check", "--", "sh", "-c", line])) as (pid, output):
        output.readline()
        for number in numbers:
            os.kill(pid, number)
            time.sleep(0.001)
        assert output.read() == ""
    assert contents(tmp_path) == precious and list(tmp_path.glob("gradtap-*")) == []


def test_a_check_that_is_killed_between_its_two_commands_leaves_nothing(precious, tmp_path, monkeypatch):
    monkeypatch.setattr(supervision, "read_trial", lambda *_: signal.raise_signal(signal.SIGKILL))
    words = ["check", "--resumed", "true", "--", sys.executable, "-c", "open('last.pt', 'w'); print('saved')"]
    with in_a_fork(lambda: cli.main(words)) as (_, output):
        assert output.read() == "saved\n"
    assert contents(tmp_path) == precious and list(tmp_path.glob("gradtap-*")) == []


def test_a_large_database_is_read_and_not_copied(tmp_path, capfd):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "data.db")) as data:
        data.executescript("create table samples (x); insert into samples values (7)")
    os.truncate(path, (1 << 30) + 4096)  # It takes no room, and SQLite goes by the size in its header.
    before = path.stat().st_mtime_ns
    script = (
        f"import os, sqlite3; data = sqlite3.connect({str(path)!r});"
        f"print('seen', data.execute('select x from samples').fetchall(), len(list(os.scandir({str(tmp_path)!r}))));"
        "data.execute('delete from samples')"
    )
    assert cli.main(["check", "--", sys.executable, "-c", script]) == 2
    err = capfd.readouterr().err
    assert "seen [(7,)] 1" in err and "with OperationalError: attempt to write a readonly database" in err
    assert path.stat().st_mtime_ns == before and list(tmp_path.iterdir()) == [path]


def test_processes_that_open_one_file_for_updating_all_see_it_whole(tmp_path, monkeypatch, capfd):
    for name, size in ("small.bin", 1 << 27), ("large.bin", 1 << 31), ("huge.bin", 1 << 40):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, size)
    script = (
        "import os, numpy; child = os.fork(); data = [numpy.memmap(name) for name in ('small.bin', 'large.bin')];"
        "numpy.memmap('huge.bin')[-1];"
        "os.write(1, f'seen {[(len(one), one.mode) for one in data]}'.encode()); child and os.wait()"
    )
    monkeypatch.chdir(tmp_path)
    assert cli.main(["check", "--", sys.executable, "-c", script]) == 2
    assert capfd.readouterr().err.count(f"seen {[(1 << 27, 'r+'), (1 << 31, 'c')]}") == 2
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    "start",
    [
        "PYTHONPATH=. {0}",
        "{0} -I",
        "{0} -m torch.distributed.run --standalone --local-addr 127.0.0.1 --no-python env PYTHONPATH=. {0}",
    ],
)
def test_a_process_that_gradtap_cannot_get_into_is_stopped(start, tmp_path, monkeypatch, capfd):
    (tmp_path / "last.pt").write_text("precious")
    monkeypatch.chdir(tmp_path)
    line = f"""{start.format(sys.executable)} -c 'import torch; torch.save(0, "last.pt")'"""
    assert cli.main(["check", "--", "sh", "-c", line]) == 2
    assert "PYTHONPATH=src:$PYTHONPATH" in capfd.readouterr().err and (tmp_path / "last.pt").read_text() == "precious"


REBUILDING = """
import pathlib
from torch.utils.cpp_extension import load_inline

pathlib.Path("generated.py").write_text("NUMBER = 2")
from generated import NUMBER
for options in {}, {"build_directory": "own"}:
    try:
        load_inline(f"kernel{len(options)}", f"int number = {NUMBER};", **options)
    except Exception:
        print("the module has", NUMBER)
"""


def test_a_module_and_an_extension_that_the_script_writes_anew_are_the_new_ones(tmp_path, monkeypatch, capfd):
    for name in "generated.py", "cache/kernel0/main.cpp", "own/main.cpp":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("NUMBER = 1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "false")  # What a compiler would read is enough.
    assert cli.main(["check", "--", sys.executable, "-c", REBUILDING]) == 2
    assert "the module has 2" in capfd.readouterr().err and (tmp_path / "generated.py").read_text() == "NUMBER = 1"
    assert "int number = 2;" in (tmp_path / "cache/kernel0/main.cpp").read_text()
    assert [path.read_text() for path in (tmp_path / "own").iterdir()] == ["NUMBER = 1"]
