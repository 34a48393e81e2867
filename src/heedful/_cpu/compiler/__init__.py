"""From Python to machine code; docs/kernels.md describes the language. It is loaded only when a kernel is compiled."""
