"""There are three *sides*: rows at the queries, rows at the keys, and a number for each pair in a window.

Any two give the third. For each token, the kernel lists its *partners*, which are a query's keys or a key's queries,
and reads their rows where they lie. It never adds to another token's row, so no two items meet.
"""
