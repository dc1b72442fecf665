"""Finds the evidence from which the supervisor explains a wrong answer."""
