"""A real two-node SLURM on one machine. Each node has its own network namespace, host name and hosts file."""

import os
import subprocess
import sys
import time
from pathlib import Path

NODES = {"node1": "10.77.0.1", "node2": "10.77.0.2"}
CPUS = 2

SLURM_CONF = """
ClusterName=test
SlurmctldHost=node1({node1})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=30
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu
ReturnToService=2
MessageTimeout=60
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
NodeName=node1 NodeAddr={node1} CPUs={cpus} Gres=gpu:1
NodeName=node2 NodeAddr={node2} CPUs={cpus} Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def isolate():
    """Restart this program in new namespaces, so that no process, mount or network device outlives it."""
    if "IN_SLURM_NAMESPACES" not in os.environ:
        os.environ["IN_SLURM_NAMESPACES"] = "1"
        unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts"]
        # The shell stays as process 1, to collect the orphans that SLURM waits for.
        os.execvp("unshare", [*unshare, "bash", "-c", '"$@"; exit $?', "bash", sys.executable, *sys.orig_argv[1:]])


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def wait_for(condition, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(1)


def start(folder: Path, loopback_host_names: bool):
    """Call `isolate` first. This process becomes part of node1. Debian maps a machine's own name to 127.0.1.1."""
    (folder / "state").mkdir(parents=True)
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, cpus=CPUS, **NODES))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")  # only so that --gpus-per-node is accepted
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    for name in NODES:
        addresses = NODES | ({name: "127.0.1.1"} if loopback_host_names else {})
        lines = ["127.0.0.1 localhost", *(f"{address} {host}" for host, address in addresses.items())]
        (folder / f"hosts-{name}").write_text("\n".join(lines) + "\n")

    run("mount", "-t", "tmpfs", "tmpfs", "/run")  # where `ip netns` keeps its names
    run("ip", "netns", "add", "node2")
    run("ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", "node2")
    in_node2 = ["nsenter", "--net=/run/netns/node2", "unshare", "--uts", "--mount"]
    subprocess.Popen([*in_node2, "bash", "-ec", _set_up("node2", folder) + "; exec slurmd -D"], **_QUIET)
    run("bash", "-ec", _set_up("node1", folder))
    for daemon in "slurmctld", "slurmd":
        subprocess.Popen([daemon, "-D"], **_QUIET)

    def are_nodes_idle():
        return subprocess.run(["sinfo", "-h", "-N", "-o", "%t"], capture_output=True).stdout.split() == [b"idle"] * 2

    wait_for(are_nodes_idle, f"the nodes; see the logs in {folder}", 120)


_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}  # the daemons have log files


def _set_up(name, folder):
    network = f"ip link set lo up; ip address add {NODES[name]}/24 dev eth0; ip link set eth0 up"
    return f"{network}; hostname {name}; mount --bind '{folder}/hosts-{name}' /etc/hosts"
