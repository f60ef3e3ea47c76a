"""A real SLURM with two nodes, in network and process namespaces of its own, so that all of it ends together."""

import os
from contextlib import contextmanager

from tests.making import BIN, ROOT, put, run_process, wait_until
from tests.servers import need, need_root, started

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
MpiDefault=none
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/spool-%n
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=8 RealMemory=65536
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=8 RealMemory=65536
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""
# Without one address besides loopback, name look-ups for 127.0.0.1 fail.
BOOT = """
ip link set lo up && ip address add 192.0.2.1/32 dev lo
mungekey --create --keyfile munge.key
munged -F -f --key-file munge.key --socket $PWD/munge.socket --pid-file munge.pid --seed-file munge.seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D & slurmd -D -N n1 & slurmd -D -N n2 &
wait
"""


@contextmanager
def slurm(folder, site=None):
    """Yields a function that runs a SLURM command and returns what it printed.

    It runs in the project's folder, or with the package that is installed in `site`, in `folder`.
    """
    need_root()
    for program in ("slurmctld", "slurmd", "sbatch", "munged", "ip"):
        need(program)
    put(folder, {"slurm.conf": CONFIG.format(folder=folder), "state/.keep": ""})
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
    environment |= {"SLURM_CONF": str(folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if site:
        environment |= {
            "PYTHONPATH": f"{site}:{os.getenv('PYTHONPATH', '')}".rstrip(":"),
            "PATH": f"{site}/bin:{BIN}:{environment['PATH']}",
        }
    apart = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child", "bash", "-ec", BOOT]
    with started(apart, folder / "slurm.log", env=environment, cwd=folder) as process:

        def command(*words):
            return run_process(
                "nsenter", f"--net=/proc/{process.pid}/ns/net", *words, env=environment, cwd=folder if site else ROOT
            ).stdout.strip()

        wait_until(lambda: (folder / "n2.pid").exists() or process.poll() is not None)
        assert process.poll() is None, (folder / "slurm.log").read_text()
        wait_until(lambda: command("sinfo", "--noheader", "--format=%D %T") == "2 idle", every=0.5)
        yield command
