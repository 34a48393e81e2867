"""Dense formulas in the array API: slow, quadratic in memory, and differentiable to any order."""
