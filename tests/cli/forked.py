"""`gradtap check -- COMMAND` with forked ranks in place of a launcher's, which cost many seconds each."""

import contextlib
import gc
import importlib.util
import os
import runpy
import sys
import tempfile

import torch.distributed as dist

from gradtap import cli
from gradtap.cli import check_script
from gradtap.launch import launchers
from gradtap.launch.files.overlay import Overlay
from gradtap.launch.orders import RESULT
from gradtap.launch.supervision import read_trial
from gradtap.session.notes import Notes
from gradtap.session.trial import Trial
from tests.harness.ranks import run_on_ranks

_launches = []


class Halted(BaseException):
    """Leaves the script where a real worker would wait to be ended."""


def halt(_):
    raise Halted


def become_worker(orders, folder):
    """Each rank stands in for the command too, for as long as it lives."""
    if dist.is_initialized() and dist.get_rank() % 2:  # The heap's order is chance, so nothing may depend on it.
        gc.get_objects = lambda objects=gc.get_objects: objects()[::-1]
    _launches.append(launchers.launching(["python"], orders, folder))
    launch = _launches[-1].__enter__()
    os.environ.update(launch.environment)
    sys.path.insert(0, str(launchers.STARTUP))
    spec = importlib.util.spec_from_file_location("sitecustomize", launchers.STARTUP / "sitecustomize.py")
    sys.modules[spec.name] = startup = importlib.util.module_from_spec(spec)  # Debian's own will take its place there.
    Trial.halt = halt
    spec.loader.exec_module(startup)
    startup._tell("ranks_joined")
    return launch.variable


def checked(script, ranks=2, *, against=None, resumed=None, resumed_ranks=None, flags=()):
    """The commands are functions. `against` runs on one rank."""
    jobs = {"script": (script, ranks), "against": (against, 1), "resumed": (resumed, resumed_ranks or ranks)}

    def run(command, orders, folder, timeout):
        function, size = jobs[command[0]]

        def body():
            variable = become_worker(orders, folder)
            results, send = [], Notes.send
            Notes.send = lambda notes, name, text="": (
                results.extend([text] * (name == RESULT)),
                send(notes, name, text),
            )
            with contextlib.suppress(Halted):
                function()
            return variable, results

        answers = run_on_ranks(body, size)
        for variable, _ in answers:
            Overlay(variable).clean_up()
        results = {text for _, own in answers for text in own}
        assert len(results) <= 1, "the verdict must not depend on the rank that reports it:\n" + "\n".join(results)
        return read_trial(folder, orders, 0, timeout)

    second = ["--against", "against"] if against else ["--resumed", "resumed"] if resumed else []
    words = ["check", *map(str, flags), *second, "--", "script"]
    return check_script.examine(cli.parse(words), run)


def kinds(result):
    assert not result.error, result.error
    return [finding.kind for finding in result.findings]


def gallery_script(name, *arguments):
    def run():
        assert dist.is_initialized()
        sys.argv = [name, *arguments]
        runpy.run_module(f"gallery.{name}")

    return run


def check_fault_and_twin(name, fault):
    def check(*arguments):
        script, resumed = gallery_script(name, *arguments), gallery_script(name, *arguments, "--resume")
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder if fault.resumed else "."):
            return checked(
                script, against=script if fault.against else None, resumed=resumed if fault.resumed else None
            )

    result = check()
    assert kinds(result)[:1] == [fault.kind], result.findings
    assert fault.says in result.findings[0].message, result.findings
    assert len(result.findings) == 1 + (name == "zero_grad_before_the_step"), result.findings
    result = check("--sound")
    assert kinds(result) == [] and result.trial.steps >= 3, result
    if fault.against:
        assert len(result.comparison.errors) >= 3 and result.comparison.update_errors, result
    if fault.resumed:
        assert (result.resume.joins_at, result.resume.steps) == (1, 2), result
