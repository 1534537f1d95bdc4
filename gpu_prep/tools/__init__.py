"""What the commands do, apart from `run`."""
