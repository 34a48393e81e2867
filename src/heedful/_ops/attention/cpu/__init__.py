"""Exact attention. `plan` and `job` run in the interpreter; the other modules are compiled."""
