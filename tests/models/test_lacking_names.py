"""A private name that a release of PyTorch lacks turns off a path, and changes no result."""

import pytest
from processes import python

from heedful._frameworks.torch import private


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", private.LOOKED_UP)
def test_without_one_name(path):
    python(f"import lacking_names; lacking_names.check([{path!r}])")


@pytest.mark.one_in(3)
def test_without_all_the_names():
    """But for two that stand in for others. Without those too, a Performer layer does not redraw."""
    paths = [path for path in private.LOOKED_UP if not path.endswith(("_autograd_node", "_transforms_active"))]
    python(f"import lacking_names; lacking_names.check({paths})")
