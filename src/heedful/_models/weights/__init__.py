"""Linear layers on their own, and the int8 copies of their weights."""
