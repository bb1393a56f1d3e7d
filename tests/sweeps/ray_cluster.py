"""Runs a sweep on a Ray head and a worker node, and kills the node in the middle of a job.

Start it only in a network namespace of its own: `ray_cluster.py OUT ARGUMENT...`.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
out, *arguments = sys.argv[1:]
# Ray saves a token in the home directory.
os.environ |= {"HOME": out, "RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0"}

from ray.cluster_utils import Cluster  # noqa: E402

node = {"object_store_memory": 80_000_000, "node_ip_address": "127.0.0.1"}
cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **node})
worker = cluster.add_node(num_cpus=1, **node)
launcher = [
    "hydra/launcher=ray",
    f"hydra.launcher.ray.init.address={cluster.address}",
]
sweep = subprocess.Popen(
    [sys.executable, "-m", "fieldguide", "train", "-m", *arguments, *launcher, f"out={out}"]
)
while not any(Path(out).glob("*/resume.ckpt")) and sweep.poll() is None:
    time.sleep(0.01)
cluster.remove_node(worker, allow_graceful=False)
cluster.add_node(num_cpus=1, **node)
status = sweep.wait()
cluster.shutdown()
sys.exit(status)
