"""The operations, a folder each: the public function, its declaration, its formula and its kernels."""
