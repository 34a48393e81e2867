"""What every CPU kernel is made with: the compiler, vectors, matrix products and the runtime."""
