"""Benchmarks. step_time.py is the command."""
