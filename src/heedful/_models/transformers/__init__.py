"""What `accelerate` knows of Transformers: its models, caches, recurrent layers and callers."""
