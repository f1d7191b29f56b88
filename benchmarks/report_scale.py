"""What `gradtap report` costs on a long log, and whether planted spikes survive its thinning.

python benchmarks/report_scale.py [--parameters 1000] [--steps 10000] [--keep report.html]

The log is synthetic, in the lines that `watch` writes. At the default size it takes 1.7 GB of temporary space.
"""

import argparse
import base64
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from gradtap.logs.format import FILE_NAME, format_step
from gradtap.logs.record import Record
from gradtap.logs.writer import LogWriter
from gradtap.ops.statistics import Stat
from gradtap.report.following import Follower

SPIKES, HEIGHT, DISTINCT_STEPS = 50, 100.0, 97


def write_log(directory, parameters, steps):
    """Returns the planted spikes as (row, step, norm). Ordinary steps repeat, which spares formatting them."""
    random = np.random.default_rng(0)
    names = tuple(f"model.layers.{at // 10}.self_attn.projection_{at % 10}.weight" for at in range(parameters))
    levels = random.lognormal(-4, 1, parameters)

    def noisy():
        return levels * random.lognormal(0, 0.2, parameters)

    def after_step_number(norms):
        norms = norms.tolist()
        stats = [Stat(147456, x, -x / 7e4, x / 384, -x / 91, x / 87, 3, 0, 0) for x in norms]
        record = Record(0, float(np.linalg.norm(norms)), names, norms)
        return format_step(record, dict(zip(names, stats, strict=True)), {}, {}).split(",", 1)[1]

    ordinary = [after_step_number(noisy()) for _ in range(DISTINCT_STEPS)]
    spiking = dict(
        zip(random.choice(range(50, steps), SPIKES, False).tolist(), random.permutation(parameters), strict=False)
    )
    planted = []
    LogWriter(directory).append("", {})
    with (directory / FILE_NAME).open("a") as file:
        for step in range(steps):
            rest = ordinary[step % DISTINCT_STEPS]
            if (row := spiking.get(step)) is not None:
                norms = noisy()
                norms[row] = HEIGHT * levels[row]
                planted.append((row, step, norms[row]))
                rest = after_step_number(norms)
            file.write(f'{{"step":{step},{rest}')
    return planted


def count_kept(page, planted):
    """The spikes that their parameter's curve has at the right step and height."""
    rows = json.loads(re.search(r'id="data">(.*?)</script>', page).group(1))["runs"][0]["rows"]
    values = np.frombuffer(base64.b64decode(rows["values"]), "<f4").reshape(-1, rows["spans"])
    steps = np.frombuffer(base64.b64decode(rows["marks"]), "<u4").reshape(-1, rows["spans"]) // 2
    return sum(np.isclose(values[row][steps[row] == step], norm).any() for row, step, norm in planted)


def time_update(directory, step):
    """The CPU time that --follow takes for one more step."""
    follower = Follower([directory])
    with (directory / FILE_NAME).open("r+") as file:
        file.readline()
        rest = file.readline().split(",", 1)[1]
        file.seek(0, os.SEEK_END)
        file.write(f'{{"step":{step},{rest}')
    start = time.process_time()
    follower.refresh()
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parameters", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--keep", type=Path, help="where to leave the report")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        report = arguments.keep or directory / "report.html"
        planted = write_log(directory, arguments.parameters, arguments.steps)
        process = subprocess.Popen(
            [sys.executable, "-m", "gradtap", "report", directory, "-o", report], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("gradtap report failed")
        print(f"log          {(directory / FILE_NAME).stat().st_size / 1e6:,.0f} MB")
        print(f"CPU time     {usage.ru_utime + usage.ru_stime:.1f} s")
        print(f"peak memory  {usage.ru_maxrss * 1024 / 1e6:,.0f} MB")
        print(f"report       {report.stat().st_size / 1e6:.1f} MB")
        print(f"spikes kept  {count_kept(report.read_text(encoding='utf-8'), planted)} of {len(planted)}")
        print(f"one update   {time_update(directory, arguments.steps):.1f} s of CPU time")


if __name__ == "__main__":
    main()
