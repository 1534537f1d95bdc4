"""The directory that `child_processes` puts on PYTHONPATH."""
