"""The computations, one folder per backend. Nothing here knows a framework."""
