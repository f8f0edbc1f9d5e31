"""A job on a real one-node Slurm: `python -m tests.chaos.slurm`.

Needs Debian's slurmctld, slurmd, slurm-client and munge. The cluster listens on loopback, keeps all its
files in a temporary folder, and is stopped at the end.
"""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from meshwright.config import dump_config
from tests.chaos.runs import assert_same_end, chaos_job, finish, newest_step, wait_until

STEPS = 150
CONFIG = """\
ClusterName=meshwright
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillWait=120
MessageTimeout=60
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4096
PartitionName=main Nodes={host} Default=YES State=UP
"""


def call(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


@contextmanager
def cluster(root):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = one.getsockname()[1], other.getsockname()[1]
    host = socket.gethostname().partition(".")[0]
    (root / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, user=getpass.getuser(), root=root))
    (root / "munge.key").write_bytes(os.urandom(128))
    (root / "munge.key").chmod(0o600)
    for name in ("state", "spool"):
        (root / name).mkdir()
    os.environ |= {
        "SLURM_CONF": str(root / "slurm.conf"),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with ExitStack() as daemons:

        def start(*command):
            log = daemons.enter_context((root / f"{command[0]}.log").open("w"))
            daemon = daemons.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            daemons.callback(daemon.send_signal, signal.SIGTERM)

        files = [f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={root}/munge.socket", *files)
        wait_until((root / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: subprocess.getoutput("sinfo --noheader --format=%T") == "idle", 120)
        daemons.callback(wait_until, lambda: not call("squeue", "--noheader"))
        daemons.callback(call, "scancel", "--partition=main")
        yield


def submit(config, root):
    (root / "job.toml").write_text(dump_config(config))
    job = call(sys.executable, "-m", "meshwright", "submit", root / "job.toml").split()[2].rstrip(".")
    (root / "job.toml").unlink()  # The job has its own copy.
    return job


def show(job, field):
    return call("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={field}:200")


def wait_for_state(job, *states):
    wait_until(lambda: show(job, "State") in (*states, "FAILED", "COMPLETED", "CANCELLED"), 600)
    assert show(job, "State") in states, f"Job {job} is {show(job, 'State')}, not {states}."


def wait_for_progress(config, job):
    before = newest_step(config)
    wait_until(lambda: newest_step(config) > before or show(job, "State") not in ("PENDING", "RUNNING"), 600)


def check(root):
    settings = {
        "ranks_per_node": 2,
        "cpus_per_node": 2,
        "time": "30",
        "options": ["--comment=a 'b' \"c\" \\ #d"],
    }
    config = chaos_job(root / "the run's %j #1", STEPS).replace(slurm=settings)
    job = submit(config, root)
    assert show(job, "Comment") == "a 'b' \"c\" \\ #d"
    for restart, (how, preempt) in enumerate(
        [
            ("Slurm's warning signal", ("scancel", "--signal=USR1", job)),
            ("scontrol requeue", ("scontrol", "requeue", job)),
        ]
    ):
        wait_for_progress(config, job)
        call(*preempt)
        wait_for_state(job, "PENDING")
        assert Path(config.run.dir, f"slurm/{job}-{restart}.saved").exists()
        print(f"After {how}, job {job} saved step {newest_step(config)} and was requeued.", flush=True)
        # It would wait two minutes. Within a second of its last turn, slurmd would refuse it.
        call("scontrol", "update", f"JobId={job}", "StartTime=now+5")
    wait_for_state(job, "COMPLETED")
    assert f"Slurm job {job} on " in (log := Path(config.run.dir, f"slurm/{job}.log").read_text())
    assert all(f"restart {restart}." in log for restart in range(3)), log
    finish(chaos_job(root / "undisturbed", STEPS), 2)
    assert_same_end(config.run.dir, root / "undisturbed")
    print("It finished, bit-exact with an undisturbed run.", flush=True)

    config = chaos_job(root / "cancelled", 100_000).replace(slurm=settings)
    job = submit(config, root)
    wait_for_progress(config, job)
    call("scancel", job)
    wait_for_state(job, "CANCELLED")
    assert show(job, "RestartCnt") == "0" and Path(config.run.dir, f"slurm/{job}-0.saved").exists()
    print(f"After scancel, job {job} saved step {newest_step(config)} and was not requeued.", flush=True)

    job = submit(config.replace(data={"train": str(root / "absent")}), root)
    wait_for_state(job, "FAILED")
    assert show(job, "RestartCnt") == "0"
    print(f"Job {job} failed and was not requeued.", flush=True)

    (root / "job.toml").write_text(dump_config(chaos_job(root / "limited", 100_000)))
    train = [sys.executable, "-m", "meshwright", "train", root / "job.toml", "slurm.margin_sec=599"]
    done = subprocess.run(["srun", "--ntasks=2", "--time=10", *train], capture_output=True, text=True)
    assert done.returncode == 75 and "time limit is near" in done.stdout and "2 × cpu" in done.stdout, done
    print("Under plain srun, two tasks were two ranks, and stopped ahead of the time limit.")


def main():
    if missing := [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)]:
        sys.exit(f"No {', '.join(missing)} on PATH: apt-get install slurmctld slurmd slurm-client munge")
    root = Path(tempfile.mkdtemp(prefix="slurm-"))
    root.chmod(0o755)  # munged wants its socket reachable.
    print(f"If a check fails, the cluster's logs and the runs stay in {root}.", flush=True)
    with cluster(root):
        check(root)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
