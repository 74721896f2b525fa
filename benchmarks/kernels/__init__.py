"""Single operations, called from Python, on the CPU and on a GPU."""
