"""Rows of unit length on the CPU, in one pass over memory each way."""
