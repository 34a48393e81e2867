"""`linearize`: attention that is exact within a window and linear beyond it, in pretrained models.

`layers` finds the attention modules, `linearized` changes them, and `checkpoints` saves and loads the result.
`attending` is what a changed module then runs: `near_and_far` for FAVOR+, or `fitted` for maps that `fitting` has
learnt from the user's `data`.
"""
