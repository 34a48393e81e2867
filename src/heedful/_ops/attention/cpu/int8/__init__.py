"""Attention with both products in int8.

`coding.py` rounds keys and values into *segments*, which are scratch or a cache. `products.py` lets the tiled kernel
read those, and `decode.py` serves a few rows. `layout.py` says what a segment holds.
"""
