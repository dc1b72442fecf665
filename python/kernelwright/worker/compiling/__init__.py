"""Builds a candidate's kernels before it has the GPU."""
