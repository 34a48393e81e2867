"""The two products of neighborhood attention as separate steps, for code that wants the weights between them."""
