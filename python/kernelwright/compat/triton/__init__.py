"""Triton's insides, and Triton-Ascend's."""
