"""Print how far FAVOR+ is from softmax attention, by the number of features and the size of queries and keys."""

import numpy as np

import heedful

FEATURES, DRAWS = (16, 64, 256, 1024, 4096), 8
q, k, v = np.random.default_rng(0).standard_normal((3, 8, 1024, 64), dtype=np.float32)
print("deviation", *(f"{count:6}" for count in FEATURES), " mean of v")
for deviation in 0.25, 0.5, 0.75, 1.0:
    inputs = q * deviation, k * deviation, v
    exact, errors = heedful.attention(*inputs), []
    for count in FEATURES:
        projections = (heedful.random_projection(count, 64, seed=seed) for seed in range(DRAWS))
        estimates = (heedful.linear_attention(*inputs, feature_map="favor", projection=w) for w in projections)
        errors.append(np.median([np.linalg.norm(estimate - exact) for estimate in estimates]))
    errors.append(np.linalg.norm(v.mean(-2, keepdims=True) - exact))
    print(f"{deviation:9}", *(f"{error / np.linalg.norm(exact):6.2f}" for error in errors))
