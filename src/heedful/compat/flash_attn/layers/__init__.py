"""Stands for `flash_attn.layers`."""
