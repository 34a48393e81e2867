"""Score and mask functions: one small language, and how to record, differentiate and evaluate it."""
