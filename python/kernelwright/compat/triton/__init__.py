"""Triton's insides, and Triton-Ascend's."""

import triton

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
