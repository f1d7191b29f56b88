"""`run` and `check` under Open MPI, Slurm, DeepSpeed's pdsh and plain ssh, on hosts that share no temporary folder."""

import json
import re
import sys

import pytest

from tests.launchers.hosts import two_hosts, wait_until
from tests.launchers.train import STEPS
from tests.trainers.script import logged_norms

pytestmark = pytest.mark.full

TRAIN = sys.executable, "-m", "tests.launchers.train"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as made:
        yield made


def assert_audited(done, ranks):
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["ran"], result["ranks"], result["audited_steps"], result["findings"]) == ("DDP", ranks, 3, [])
    return result


def assert_ended(hosts, folder):
    wait_until(lambda: not hosts.pythons("alpha") and not hosts.pythons("beta"), 10)
    assert not (folder / "finished").exists()


def test_mpirun_takes_the_watch_to_another_host(hosts, tmp_path):
    script = f"mpirun -x HOME --host alpha,beta {' '.join(TRAIN)} alpha"
    done = hosts.run("alpha", "gradtap", "run", "--watch", "log", "--", "sh", "-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    printed = dict(enumerate(map(float, re.findall(r"norm (\S+)", done.stdout))))
    assert len(printed) == STEPS and logged_norms(tmp_path / "log") == pytest.approx(printed, rel=1e-5)
    assert done.stderr.count("gradtap") == done.stderr.count("gradtap run: watching 4 parameters under DDP") == 2


@pytest.mark.parametrize(
    "launcher",
    [
        "/usr/bin/mpiexec --host beta:2 -n 1 {0} : --host beta:2 -n 1 {0}",
        "mpirun --mca mca_base_env_list HOME --host beta:2 {0}",
        "env OMPI_MCA_mca_base_env_list=HOME mpirun --host beta:2 {0}",
    ],
)
def test_each_way_to_tell_mpirun_of_variables(launcher, hosts):
    words = launcher.format("env").split()
    done = hosts.run("alpha", "gradtap", "run", "--audit", "--", *words)
    assert len(re.findall(r"(?m)^(PYTHON_GRADTAP_\w+=|PYTHONPATH=.*startup)", done.stdout)) == 4, done.stderr


def test_check_under_srun_gets_verdict_and_gradients_from_another_host(hosts, tmp_path):
    srun = "srun", "--nodelist", "beta", "--ntasks", 2
    done = hosts.run(
        "alpha", "gradtap", "check", "--json", "--against", " ".join(TRAIN), "--", *srun, *TRAIN, "beta", cwd=tmp_path
    )
    against = assert_audited(done, 2)["against"]
    assert len(against["steps"]) == 3 and not against["by_sketches"]
    assert done.stderr.count("auditing 4 parameters under DDP") == 1
    assert_ended(hosts, tmp_path)
    wait_until(lambda: hosts.run("alpha", "squeue", "--noheader").stdout == "", 10)


def test_check_inside_srun_gives_each_task_its_verdict(hosts, tmp_path):
    srun = "srun", "--nodes", 2, "--ntasks", 3
    done = hosts.run("alpha", *srun, "gradtap", "check", "--", *TRAIN, "alpha", cwd=tmp_path)
    assert (done.returncode, done.stdout.count("DDP on 3 ranks, 4 parameters: audited 3 steps")) == (0, 3), done.stderr
    assert done.stderr.count("auditing 4 parameters") == 2, "SLURM_LOCALID chooses one task of each host"
    assert_ended(hosts, tmp_path)


def test_check_through_accelerate_and_pdsh_leaves_no_orders_behind(hosts, tmp_path):
    (tmp_path / "hostfile").write_text("alpha slots=1\nbeta slots=1\n")
    (tmp_path / ".deepspeed_env").write_text("MINE=1\n")
    flags = "--use_deepspeed --num_machines 2 --num_processes 2 --deepspeed_hostfile hostfile --main_process_ip alpha"
    launcher = "accelerate", "launch", *flags.split(), "--machine_rank=0", "--deepspeed_multinode_launcher=pdsh", "-m"
    assert_audited(
        hosts.run("alpha", "gradtap", "check", "--json", "--", *launcher, TRAIN[-1], "alpha", cwd=tmp_path), 2
    )
    assert_ended(hosts, tmp_path)
    assert (tmp_path / ".deepspeed_env").read_text() == "MINE=1\n"


def test_orders_that_a_killed_check_has_left_do_not_stop_a_later_job(hosts, tmp_path):
    leak = "env | grep ^PYTHON > .deepspeed_env; kill -KILL $PPID"
    hosts.run("alpha", "gradtap", "check", "--timeout", 2, "--", "sh", "-c", leak, cwd=tmp_path)
    assert "PYTHON_GRADTAP_" in (tmp_path / ".deepspeed_env").read_text()
    (tmp_path / "hostfile").write_text("alpha slots=1\nbeta slots=1\n")
    done = hosts.run("alpha", "deepspeed", "--hostfile", "hostfile", "--module", TRAIN[-1], "alpha", cwd=tmp_path)
    assert (done.returncode, done.stdout.count(" norm ")) == (0, STEPS) and (tmp_path / "finished").exists(), done


def test_a_rank_that_gradtap_has_not_reached_is_named_and_training_goes_on(hosts, tmp_path):
    train, path = f"{' '.join(TRAIN)} alpha", hosts.environment["PYTHONPATH"]
    there = f"ssh beta 'cd {tmp_path}; PYTHONPATH={path} RANK=1 WORLD_SIZE=2 {train}'"
    script = f"{there} & RANK=0 WORLD_SIZE=2 {train}; wait"
    done = hosts.run("alpha", "gradtap", "run", "--watch", "log", "--", "sh", "-c", script, cwd=tmp_path)
    assert (done.returncode, done.stdout.count("norm ")) == (0, STEPS), done.stderr
    assert "gradtap has not reached rank 1" in done.stderr and "was not joined" not in done.stderr


def test_a_worker_that_cannot_reach_its_check_does_not_train(hosts, tmp_path):
    srun = "srun", "--nodelist", "beta"
    done = hosts.run("alpha", "GLOO_SOCKET_IFNAME=lo", "gradtap", "check", "--", *srun, *TRAIN, cwd=tmp_path)
    assert done.returncode == 2 and "cannot reach the command on alpha" in done.stderr, done.stderr
    assert_ended(hosts, tmp_path)
