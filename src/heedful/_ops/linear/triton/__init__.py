"""Linear attention, as the three sweeps that `cpu/job.py` explains.

Features never interact but in sums, nor do the values' columns. So a program takes one *part* of each, for one head,
keeps that part of the state in registers, and writes partial results. With few heads, it also takes only one
*piece* of the sequence.
"""
