"""Run by test_ray.py in a network namespace: a bench on two Ray nodes, one of which is killed on the way."""

import subprocess
import sys

from command_line import COMMAND
from ray.cluster_utils import Cluster

NODE = {"num_cpus": 1, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
cluster = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False})
try:
    doomed = cluster.add_node(**NODE)
    cluster.wait_for_nodes()
    with subprocess.Popen(
        [*COMMAND, *sys.argv[1:], "--ray", cluster.address], stdout=subprocess.PIPE, text=True
    ) as run:
        print(run.stdout.readline(), end="")
        cluster.remove_node(doomed, allow_graceful=False)
        print(run.stdout.read(), end="")
finally:
    cluster.shutdown()
sys.exit(run.returncode)
