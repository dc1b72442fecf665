"""Copies, compares and varies tensors."""
