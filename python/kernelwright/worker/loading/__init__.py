"""Turns users' text into tasks and candidates."""
