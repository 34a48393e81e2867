"""Other libraries' interfaces on heedful's kernels, so that changing one import is the whole migration."""
