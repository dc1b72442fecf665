"""Trains with DDP and then FSDP in two processes on the CPU, and compares the gradients with eager's."""

import copy
import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from unjudged import unjudged

from kernelwright.backend import backend, building


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x).tanh()


def gradients(model, run):
    for _ in range(2):  # the first step builds
        model.zero_grad()
        run(torch.full((4, 8), 1.0 + dist.get_rank())).square().sum().backward()
    return [getattr(it.grad, "to_local", it.grad.clone)() for it in model.parameters()]


def sharded(model):
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))


def train(rank, meeting_place):
    warnings.filterwarnings("error", ".*Kernelwright")
    dist.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = Network()
    for wrap in (nn.parallel.DistributedDataParallel, sharded):
        eager, ours = wrap(copy.deepcopy(model)), wrap(copy.deepcopy(model))
        torch.compiler.reset(), building._known.clear()
        with unjudged() as built:
            found = gradients(ours, torch.compile(ours, backend=backend))
        assert built.call_count == 2
        torch.testing.assert_close(found, gradients(eager, eager), rtol=1e-4, atol=1e-4)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    child = os.fork()
    train(int(child == 0), sys.argv[1])
    sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
