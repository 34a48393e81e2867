"""Paged attention is the softmax engine, told where the pages are."""
