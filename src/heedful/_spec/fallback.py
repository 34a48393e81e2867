"""The warning, given once per reason, that a call needs quadratic memory."""

import warnings


class FallbackWarning(UserWarning):
    """A call took a path whose memory grows with Lq x Lk."""


_given: set[str] = set()


def warn_once(path: str, reason: str) -> None:
    if reason not in _given:
        message = f"heedful is using {path}, whose memory grows with Lq x Lk, because {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _given.add(reason)
