"""Kernelwright: a PyTorch module in, verified faster GPU kernels out."""
