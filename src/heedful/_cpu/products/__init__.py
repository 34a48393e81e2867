"""Matrix products, one for each instruction that multiplies."""
