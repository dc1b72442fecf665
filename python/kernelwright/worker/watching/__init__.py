"""Sees what a candidate does during a call."""
