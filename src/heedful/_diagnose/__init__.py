"""Finding out whether heedful works on this machine."""
