"""What holds for every operation and layer: tracing, batched gradients, and warm calls on a device."""

import io

import pytest
import torch
from every_call import LAYERS, NAMES, OPERATIONS, case
from torch.autograd.functional import hessian, jacobian
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

SIZES = 2, 6, 6
OTHER_SIZES = (3, 6, 6), (1, 6, 6), (2, 9, 4), (2, 9, 8), (2, 5, 4)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.one_in(2)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", NAMES)
def test_a_trace_is_right_for_new_inputs_or_refuses_their_shapes(name):
    (function, make), file = case(name), io.BytesIO()
    torch.jit.save(torch.jit.trace(function, make(*SIZES)), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    with torch.jit.optimized_execution(False):
        for sizes in SIZES, *OTHER_SIZES:
            inputs = make(*sizes)
            try:
                found = traced(*inputs)
            except RuntimeError:
                assert sizes != SIZES
                continue
            assert_close(found, function(*inputs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", LAYERS)
def test_a_traced_layer_trains(name):
    layer, make = case(name)
    traced, inputs, weights = torch.jit.trace(layer.train(), make(*SIZES)), make(*SIZES), list(layer.parameters())
    assert_close(*(torch.autograd.grad(call(*inputs).sin().sum(), weights) for call in (traced, layer)))


def few_outputs(name):
    """A function of the first input, and that input."""
    function, make = case(name)
    first, *others = make(1, 5, 4)
    if name == "paged" or not first.is_floating_point():
        pytest.skip("it has no gradient for an input")
    return lambda x: function(x, *[x * y if y.is_floating_point() else y for y in others]).flatten()[5::97].sin(), first


@pytest.mark.parametrize("name", NAMES)
def test_a_vectorized_jacobian_equals_the_loop(name):
    function, x = few_outputs(name)
    expected = jacobian(function, x)
    assert expected.any()
    assert_close(jacobian(function, x, vectorize=True), expected)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("name", NAMES)
def test_other_vectorized_derivatives_equal_the_loop(name):
    function, x = few_outputs(name)
    directions, weights = torch.randn(*x.shape, 2) / 4, torch.zeros(2)

    def loss(weights):
        return function(x + directions @ weights).sum()

    expected = hessian(loss, weights)
    assert_close(hessian(loss, weights, vectorize=True), expected)
    if name not in ("unfused natten", "native attention", "neighborhood by the reference", "sparse"):  # PyTorch cannot
        assert_close(jacobian(loss, weights, vectorize=True, strategy="forward-mode"), jacobian(loss, weights))
        assert_close(hessian(loss, weights, vectorize=True, outer_jacobian_strategy="forward-mode"), expected)

    def penalty(vectorize):
        slopes = jacobian(lambda weights: function(x + directions @ weights), weights, True, vectorize=vectorize)
        return torch.autograd.grad(slopes.square().sum(), weights)

    weights.requires_grad_()
    assert_close(penalty(vectorize=True), penalty(vectorize=False))


class HostCopies(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sources = args[function is torch.Tensor.new_tensor :]
        if function in (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.to, torch.Tensor.new_tensor):
            is_from_host = not getattr(sources[0], "is_meta", False)
        else:
            is_from_host = any(torch.is_tensor(x) and x.is_cpu and x.ndim for x in tree_leaves(sources))
        if is_from_host and getattr(result, "is_meta", False):
            self.seen.append(function.__name__)
        return result


@pytest.mark.filterwarnings("ignore::heedful.FallbackWarning")
@pytest.mark.parametrize("name", [*OPERATIONS, *LAYERS])
def test_a_warm_call_on_a_device_copies_nothing_from_the_host(name):
    """Reading a value on "meta" raises."""
    function, make = case(name)
    inputs = [x.to("meta") for x in make(*SIZES)]
    function = function.to("meta").train() if name in LAYERS else function
    function(*inputs)
    with HostCopies() as copies:
        assert function(*inputs).is_meta
    assert copies.seen == []
