"""Timing implementations of an op side by side."""
