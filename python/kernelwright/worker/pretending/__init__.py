"""Stands in for a GPU or an NPU that is not there."""
