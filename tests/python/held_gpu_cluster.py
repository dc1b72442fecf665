"""Run by test_ray.py in a network namespace: a cluster whose only GPU, which Ray takes on trust, is held at first."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ray
from command_line import KERNEL, RELU

from kernelwright import UserError, cluster


@ray.remote(num_gpus=1, num_cpus=0)
class Trainer:
    pass


def say(text):
    print(text, file=sys.__stdout__)


subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
ray.init(num_cpus=1, num_gpus=1, object_store_memory=80 * 2**20, include_dashboard=False, _node_ip_address="127.0.0.1")
trainer = Trainer.remote()
ray.get(trainer.__ray_ready__.remote())
with mock.patch.object(ray, "init"):
    try:
        with mock.patch.multiple(cluster, _SILENCE_S=0.5, _PATIENCE_S=2):
            cluster.Cluster("", use_gpu=True)
    except UserError as error:
        say(error)
    ray.kill(trainer)
    stations = cluster.Cluster("", use_gpu=True)
try:
    stations.run(json.dumps({"task": RELU, "candidate": KERNEL, "chip": "v5e"}), 1)
except UserError as error:
    say(error)
endless = {"task": RELU, "candidate": "import time\ntime.sleep(3600)", "timeout": 3600}
job = ThreadPoolExecutor().submit(stations.run, json.dumps(endless), 2)
while not job.done():
    time.sleep(0.5)
    stations.cancel(2)
say(json.loads(job.result())["report"]["status"])
