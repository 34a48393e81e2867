"""Running recorded layers: binding a call, launching a stack, and which tokens are computed."""
