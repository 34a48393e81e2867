"""Paged attention. `plan` and `job` run in the interpreter; `decode` is compiled."""
