"""heedful, as it would be with a release of PyTorch that lacks some private names. For a process of its own.

PyTorch itself needs most of them, so they are hidden only from heedful's look-up.
"""

import copy
import pkgutil
import warnings
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import heedful


def import_without(paths):
    def resolve_name(name, resolve=pkgutil.resolve_name):
        if any(f"{name}.".startswith(f"torch.{path}.") for path in paths):
            raise AttributeError(name)
        return resolve(name)

    with mock.patch("pkgutil.resolve_name", resolve_name):
        from heedful._frameworks.torch import private
    assert set(paths) - {"_C._functorch.is_gradtrackingtensor"} <= set(private.MISSING)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def derivatives(attend, x):
    def loss(x):
        return attend(x, x.cos(), x.sin()).square().sum()

    leaf = x.clone().requires_grad_()
    with torch.autograd.forward_ad.dual_level():
        tangent = torch.autograd.forward_ad.unpack_dual(loss(torch.autograd.forward_ad.make_dual(x, x))).tangent
    return (
        attend(x, torch._neg_view(x), x),
        torch.autograd.grad(loss(leaf), leaf),
        torch.vmap(torch.func.grad(loss))(x[None]),
        torch.func.jvp(lambda y: torch.func.jvp(loss, (y,), (x,))[1], (x,), (x,)),
        tangent,
        torch.jit.trace(loss, x, check_trace=False)(-x),
    )


def check_operations():
    x = torch.randn(1, 2, 5, 8) / 2
    assert_close(derivatives(heedful.attention, x), derivatives(lambda q, k, v: (q @ k.mT / 8**0.5).softmax(-1) @ v, x))
    heedful.attention(x, x, x)
    with torch.autocast("cpu"):
        assert heedful.attention(x, x, x).dtype == sdpa(x, x, x).dtype


def check_redraws():
    from heedful.nn import PerformerAttention

    first, x = PerformerAttention(8, 1, num_features=8, redraw_interval=2), torch.randn(5, 1, 4, 8, requires_grad=True)
    found = []
    for call in lambda f, x: checkpoint(f, x, use_reentrant=False), lambda f, x: f(x):
        layer = copy.deepcopy(first)
        found.append(torch.autograd.grad(sum(call(layer, each).square().sum() for each in x), x))
        assert not torch.equal(layer.projection, first.projection)
    assert_close(*found)


@torch.no_grad()
def check_model():
    stock = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    model, x = heedful.accelerate(copy.deepcopy(stock)), torch.randn(2, 9, 32)
    assert_close(model(x), stock(x))
    for each in model, stock:
        each.layers[0].linear1.weight.data = each.layers[0].linear1.weight.flip(0)
        each.layers[1].norm1.eps = 0.5
    assert_close(model(x), stock(x))
    torch.nn.modules.module.register_module_forward_hook(
        lambda module, given, out: out * 2 if torch.is_tensor(out) else out
    )
    torch.backends.mha.set_fastpath_enabled(False)
    assert_close(model(x), stock(x))


def check(paths):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    import_without(paths)
    check_operations()
    check_redraws()
    check_model()
