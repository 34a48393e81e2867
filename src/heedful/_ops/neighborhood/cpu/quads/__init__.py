"""The kernels for small windows, which take a box's queries four at a time.

With queries in the lanes, sixteen of them multiply all the keys that any of them sees: 100 for a window of 7 x 7. Here
the lanes hold keys, or the columns of their values, and a *quad* of queries is broadcast, so it multiplies only 64.
A quad's keys are one range of the halo, short enough for a plain softmax.
"""
