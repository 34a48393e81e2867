"""The dense formulas that results are compared with, and the rule for how near they must come."""
