"""Linear attention on the CPU. Start with `job.py`."""
