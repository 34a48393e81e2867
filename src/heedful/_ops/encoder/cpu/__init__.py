"""All of an encoder layer but its attention, in two kernels: the *head* before it and the *tail* after it.

An item is a block of tokens. It is packed once into panels, with tokens along the lanes, and stays so through every
product, activation and norm. Weights are the broadcast operand, read where they lie: a copy could go stale.
"""
