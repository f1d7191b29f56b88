"""`gradtap report --follow`: reading a log that grows, the server, and the page that keeps up."""

import contextlib
import http.client
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from gradtap.cli import main
from gradtap.logs import reader
from gradtap.report.following import Follower
from gradtap.report.server import ReportServer
from tests.monitor import browsing
from tests.monitor.browsing import drawn, focused, headings, open_rows, press, ranges, traces, visited
from tests.monitor.common import record, write_log

browser = browsing.browser

NAMES = [f"layers.{at}.weight" for at in range(60)]


def grow(directory, steps, norm=1.0, **more):
    """Returns the file."""
    records = [record(step, dict.fromkeys(NAMES, norm), **more) for step in steps]
    return write_log(directory, records) / "gradients.jsonl"


def shown(follower):
    """The number of steps of each run, and the notices."""
    follower.refresh()
    data = json.loads(follower.data)
    assert not any("could not be read" in message["text"] for message in data["messages"])
    return {run["label"]: run["records"] for run in data["runs"]}, data["notices"]


@contextlib.contextmanager
def served(*runs, port=0):
    with ReportServer(Follower(runs), port) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def get(port, path, host="127.0.0.1"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path, headers={"Host": host})
        response = connection.getresponse()
        return response.status, response.read()


def test_only_new_lines_are_read_and_half_a_line_is_waited_for(tmp_path, monkeypatch):
    whole = grow(tmp_path / "whole", range(5)).read_bytes().splitlines(keepends=True)
    path = grow(tmp_path / "a", range(3))
    follower, parsed, parse = Follower([path.parent]), [], reader.parse
    monkeypatch.setattr(reader, "parse", lambda line: parsed.append(line) or parse(line))
    before = follower.data
    with path.open("ab", buffering=0) as file:
        file.write(whole[4][:100])
        assert shown(follower) == ({"a": 3}, []) and follower.data is before
        file.write(whole[4][100:] + whole[5])
        assert shown(follower) == ({"a": 5}, []) and parsed == whole[4:]


def test_a_log_that_grows_byte_by_byte_ends_as_one_that_was_read_at_once(tmp_path):
    steps = [0, 1, 2, 1, 2, 0, 1]  # a resume, and then another run
    whole = write_log(tmp_path / "whole", [record(step, {"w": 1.0 + at}) for at, step in enumerate(steps)])
    growing = reader.LogReader(path := tmp_path / "gradients.jsonl", growing=True)
    with path.open("ab", buffering=0) as file:
        for byte in (whole / "gradients.jsonl").read_bytes():
            file.write(bytes([byte]))
            with contextlib.suppress(reader.NoStepsError):
                growing.read()
    assert growing.read() == reader.read_runs(path) and [log.restarts for log in growing.read()] == [[1], []]


def test_a_line_that_gets_a_late_figure_is_read_again(tmp_path):
    path = write_log(tmp_path, [record(step, {"w": 1.0, "v": 2.0}) for step in range(3)]) / "gradients.jsonl"
    (growing := reader.LogReader(path, growing=True)).read()
    path.write_text(path.read_text().removesuffix("}\n") + ',"figures":{"tokens":7}}\n')
    (log,) = growing.read()
    assert (log.damaged, log.records[-1].figures) == ([], {"tokens": 7})


@pytest.mark.parametrize("count", [2, 4, 9])
@pytest.mark.parametrize("put", [os.replace, shutil.copyfile], ids=["replaced", "rewritten"])
def test_another_log_in_its_place_is_read_from_its_start(put, count, tmp_path):
    path = grow(tmp_path / "a", range(4))
    growing = reader.LogReader(path, growing=True)
    growing.read()
    put(grow(tmp_path / "b", range(count), 2.0), path)
    (log,) = growing.read()
    assert [one.norms[0] for one in log.records] == [2.0] * count and not log.damaged


def test_logs_come_and_go(tmp_path):
    follower = Follower([job := tmp_path / "job"])
    assert shown(follower) == ({}, [f"Waiting for the first step in {job}."])
    first = grow(job / "actor", range(2))
    assert shown(follower) == ({"actor": 2}, [])
    grow(job / "critic", range(3))
    assert shown(follower) == ({"actor": 2, "critic": 3}, [])
    first.write_bytes(b"")
    assert shown(follower) == ({"critic": 3}, [f"Waiting for the first step in {first.parent}."])
    first.write_bytes(b"notes\n")
    assert "is not a gradient log" in shown(follower)[1][0]
    first.unlink()
    grow(job / "actor", range(5))
    assert shown(follower) == ({"actor": 5, "critic": 3}, [])


def test_the_server_gives_the_page_and_its_data_to_loopback_alone(tmp_path, capsys):
    grow(tmp_path, range(2))
    with served(tmp_path) as server:
        host, port = server.socket.getsockname()
        assert host == "127.0.0.1" and get(port, "/")[1].startswith(b"<!doctype html>")
        version = json.loads(get(port, "/data", "localhost:8000")[1])["version"]
        assert get(port, f"/data?after={version}", f"[::1]:{port}") == (204, b"")
        for path in ("/gradients.jsonl", "/data/", "/../gradients.jsonl"):
            assert get(port, path)[0] == 404
        for name in ("example.test", "localhost.example.test", f"127.0.0.1.example.test:{port}", ""):
            assert get(port, "/", name)[0] == get(port, "/data", name)[0] == 403
        assert main(["report", str(tmp_path), "--follow", "--port", str(port)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "Pass another --port" in line


def test_the_command_prints_its_address_and_ends_on_ctrl_c(tmp_path):
    # A shell starts a background job with SIGINT ignored, and the tests may be one.
    program = (
        "import signal, sys, gradtap.cli; signal.signal(2, signal.default_int_handler); sys.exit(gradtap.cli.main())"
    )
    command = [sys.executable, "-c", program, "report", "later", "--follow"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(process.stdout.readline().partition("http://127.0.0.1:")[2].partition("/")[0])
            assert b"Waiting for the first step in later" in get(port, "/data")[1]
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60), process.returncode) == (("", ""), 0)
        finally:
            process.kill()
    assert list(tmp_path.iterdir()) == []


def test_the_page_follows_a_job_and_keeps_the_view(browser, tmp_path):
    def reaches(step):
        page.wait_for_function("step => extent?.[1] > step", arg=step)
        return drawn(page)

    def place():
        return page.locator(f".row[data-name='{NAMES[30]}']").bounding_box()["y"]

    job = tmp_path / "job"
    with contextlib.ExitStack() as servers:
        server = servers.enter_context(served(job))
        with visited(browser, server.url, server.url) as page:
            assert "Waiting for the first step" in page.inner_text("#status") and headings(page) == ["Findings"]
            grow(job, range(20))
            assert ranges(reaches(19)) == {(-0.5, 19.5)}
            grow(job, range(20, 30))
            assert ranges(reaches(29)) == {(-0.5, 29.5)}, "a view of all steps grows"

            press(page, "m", "s", "5", "Tab", *"15", "Enter", "Escape", "/", *"weight", "Enter")
            press(page, *["PageDown"] * 3, "Enter")
            address, before = page.url, place()
            grow(job, [30], math.nan, loss=2.0, lr=[0.1])
            assert {"Loss", "Learning rate"} < set(headings(reaches(30))), "these push the table down"
            assert (page.url, place()) == (address, pytest.approx(before, abs=1))
            assert (ranges(page), open_rows(page), focused(page)) == ({(4.5, 15.5)}, [NAMES[30]], NAMES[30])

            page.get_by_label("Show NaN").click()
            press(page, "s", "2")
            grow(job, [31], math.nan)
            grow(job / "critic", range(40))
            reaches(39).wait_for_selector(".finding:has-text('steps 30 to 31')")
            assert page.is_visible("[aria-current=true] p") and page.input_value("#first") == "2"
            assert page.inner_text("#runs [aria-pressed=true]") == "job" and len(traces(page, "#total")[1]["x"]) == 40

            servers.close()
            page.wait_for_selector("#status:has-text('does not answer')")
            grow(job / "critic", [40])
            servers.enter_context(served(job, port=server.server_address[1]))
            assert "does not answer" not in reaches(40).inner_text("#status")
