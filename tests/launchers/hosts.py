"""Two hosts on one machine. Each has its own network, name, processes and temporary folder, and an ssh server."""

import contextlib
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}
ROOT, PROGRAMS = Path(__file__).parents[2], Path(sys.executable).parent

SLURM = """
ClusterName=test
SlurmctldHost=alpha
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/tmp
SlurmdSpoolDir={folder}/tmp
SlurmctldPidFile={folder}/tmp/slurmctld.pid
SlurmdPidFile={folder}/tmp/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=alpha,beta CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true"
        time.sleep(0.1)
    return found


class Hosts:
    """Both see `folder`, except for `folder/tmp`."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self._first = folder, stack, {}
        self.environment = {
            "PATH": f"{folder}/bin:{PROGRAMS}:{os.environ['PATH']}:/usr/sbin",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "HOME": str(folder),
            "TMPDIR": str(folder / "tmp"),
            "SLURM_CONF": str(folder / "slurm.conf"),
            **{"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""},
            **dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), "1"),
        }
        (folder / "tmp").mkdir()
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in ADDRESSES.items()))
        for name in ADDRESSES:
            self._boot(name)
        ends = [["name", "eth0", "netns", str(process.pid)] for process in self._first.values()]
        subprocess.run(
            ["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True, env=self.environment
        )
        for name, address in ADDRESSES.items():
            self._set_up(name, f"ip address add {address}/24 dev eth0; ip link set eth0 up; ip link set lo up")
        self._start_ssh()
        self._start_slurm()

    def run(self, host, *command, cwd=None):
        words = self._inside(host, command, cwd or self.folder)
        pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run(words, env=self.environment, timeout=280, check=False, **pipes)

    def pythons(self, host):
        return self.run(host, "pgrep", "--full", "--runstates", "R,S,D,T", "python").stdout.split()

    def _inside(self, host, command, cwd):
        namespaces = ["--net", "--uts", "--mount", "--pid"]
        return ["nsenter", "-t", str(self._first[host].pid), *namespaces, "env", "-C", str(cwd), *map(str, command)]

    def _set_up(self, host, script):
        done = self.run(host, "sh", "-ec", script)
        assert done.returncode == 0, done.stderr

    def _boot(self, name):
        """When its first process is killed, so are all the others."""
        namespaces = ["--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]
        command = ["unshare", *namespaces, "bash", "-c", "echo; read"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self._stack.enter_context(subprocess.Popen(command, **pipes))
        self._stack.callback(holder.kill)
        assert holder.stdout.readline(), "making namespaces takes root"
        (self._first[name],) = psutil.Process(holder.pid).children()
        mounts = "mount -t tmpfs none tmp; mount -t tmpfs none /run; mount --bind hosts /etc/hosts; mkdir /run/sshd"
        self._set_up(name, f"hostname {name}; {mounts}")

    def _start_ssh(self):
        key, ssh = self.folder / "key", self.folder / "bin" / "ssh"
        self._set_up("alpha", "ssh-keygen -q -t ed25519 -N '' -f key; mkdir bin")
        options = "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"
        ssh.write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F none -i {shlex.quote(str(key))} {options} "$@"\n')
        ssh.chmod(0o755)
        passed = " ".join(
            f"{name}={self.environment[name]}" for name in ("TMPDIR", "OMP_NUM_THREADS", "DS_ACCELERATOR")
        )
        settings = [
            f"HostKey {key}",
            f"AuthorizedKeysFile {key}.pub",
            "StrictModes no",
            "UsePAM yes",
            f"SetEnv {passed}",
        ]
        (self.folder / "sshd_config").write_text("\n".join([*settings, "PasswordAuthentication no\n"]))
        for name in ADDRESSES:
            self._set_up(name, "/usr/sbin/sshd -f $PWD/sshd_config")

    def _start_slurm(self):
        (self.folder / "slurm.conf").write_text(SLURM.format(folder=self.folder))
        files = "--socket $PWD/munge --key-file $PWD/munge.key --pid-file /run/m.pid --log-file /run/m.log"
        self._set_up("alpha", f"mungekey -k munge.key; munged --force {files} --seed-file /run/m.seed; slurmctld")
        for name in ADDRESSES:
            self._set_up(name, "slurmd")
        wait_until(lambda: self.run("alpha", "sinfo", "--noheader", "--format", "%D %t").stdout == "2 idle\n")


@contextlib.contextmanager
def two_hosts(folder):
    with contextlib.ExitStack() as stack:
        yield Hosts(folder, stack)
