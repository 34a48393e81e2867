"""Falling back to a slower path, and the warning of it, which is given once per reason."""

import warnings


class FallbackWarning(UserWarning):
    """A call took a path whose memory grows with Lq x Lk, or a GPU kernel cannot be used."""


class CompileFailure(RuntimeError):
    """A kernel does not compile for a device, does not fit it, or gives wrong results there."""


_given: set[str] = set()


def warn_once(path: str, reason: str) -> None:
    if reason not in _given:
        message = f"heedful is using {path}, whose memory grows with Lq x Lk, because {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _given.add(reason)
