"""Other libraries' interfaces on heedful's kernels. After `install`, code that imports them runs unedited."""

from heedful.compat._install import install, uninstall

__all__ = ["install", "uninstall"]
