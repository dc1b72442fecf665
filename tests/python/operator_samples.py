"""Compiles the samples that PyTorch tests its own operators with, and compares the results with eager's.

PYTHONPATH=python python tests/python/operator_samples.py [--dtype float32] [--layout gaps] [--most 20] [OPERATOR ...]

Importing those samples changes PyTorch's settings, so tests run this as a process of its own.
"""

import argparse
import itertools
import random
import re
import sys
import warnings

import torch
from emitted import DEVICE, TOLERANCES
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import kernelwright

LARGEST = 20_000
# Their results are not defined, or they take no tensor that a module could be given.
LEFT_OUT = re.compile(r"empty|resize|jiterator|sparse")


def with_gaps(x):
    return torch.stack([x, x], -1)[..., 1]


def reversed_in_memory(x):
    axes = list(range(x.dim()))[::-1]
    return x.permute(axes).clone(memory_format=torch.contiguous_format).permute(axes)


LAYOUTS = {"plain": torch.clone, "gaps": with_gaps, "reversed": reversed_in_memory}


class Call(torch.nn.Module):
    """Of an operator on one sample, whose tensors are the arguments."""

    def __init__(self, function, sample):
        super().__init__()
        leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs), lambda it: isinstance(it, torch.Size))
        leaves = [torch.Tensor if torch.is_tensor(it) else it for it in leaves]

        def call(tensors):
            first, rest, keywords = tree_unflatten([next(tensors) if it is torch.Tensor else it for it in leaves], tree)
            return function(first, *rest, **keywords)

        self.call = call

    def forward(self, *tensors):
        return [it for it in tree_leaves(self.call(iter(tensors))) if torch.is_tensor(it)]


def tensors_of(sample):
    return [it for it in tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(it)]


def run(module, sample, layout):
    """The results, then the arguments as the call left them."""
    arguments = [layout(it) for it in tensors_of(sample)]
    torch.manual_seed(1)
    return module(*arguments) + arguments


def compare(function, sample, layout):
    """Raises unless the results agree. False if eager refuses the sample."""
    module = Call(function, sample)
    try:
        wanted = run(module, sample, layout)
    except Exception:
        return False
    torch.compiler.reset()  # or after eight calls in pieces, Dynamo would leave the others to eager
    found = run(kernelwright.compile(module, tuple(map(layout, tensors_of(sample)))), sample, layout)
    for got, want in zip(found, wanted, strict=True):
        tolerance = TOLERANCES.get(want.dtype.to_real(), 0)
        torch.testing.assert_close(got, want, rtol=tolerance, atol=10 * tolerance, equal_nan=True)
    return True


def samples_of(operator, dtype, most):
    torch.manual_seed(0)
    every = itertools.islice(operator.reference_inputs(DEVICE, dtype), 100 * most)
    small = [it for it in every if 0 < sum(map(torch.numel, tensors_of(it))) <= LARGEST]
    return random.Random(0).sample(small, min(most, len(small)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operators", nargs="*", help="names in PyTorch's op_db; all by default")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--layout", default="plain", choices=LAYOUTS)
    parser.add_argument("--most", default=20, type=int, help="samples of each operator")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    dtype, agreed, failed = getattr(torch, options.dtype), 0, 0
    for operator in op_db:
        is_chosen = operator.name in options.operators if options.operators else not LEFT_OUT.search(operator.name)
        if not is_chosen or dtype not in operator.supported_dtypes(DEVICE):
            continue
        for sample in samples_of(operator, dtype, options.most):
            try:
                agreed += compare(operator.op, sample, LAYOUTS[options.layout])
            except Exception as error:
                failed += 1
                print(operator.name, sample.summary(), " ".join(repr(error).split())[:300], sep="\n    ", flush=True)
    print(f"{agreed} agree, and {failed} do not")
    return failed > 0 or agreed == 0


if __name__ == "__main__":
    sys.exit(main())
