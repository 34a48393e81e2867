"""The frameworks' own fused attention."""
