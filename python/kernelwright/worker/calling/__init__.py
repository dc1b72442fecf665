"""Calls a model in the same way in every worker."""
