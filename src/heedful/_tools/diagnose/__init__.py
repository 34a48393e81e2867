"""Finding out whether heedful works on this machine, and whether it helps a model."""
