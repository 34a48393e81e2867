"""Tensors that are not plain memory are converted, understood or refused, forward and backward."""

import pytest
import torch
from gpu_bridge import DEVICE
from torch._subclasses import FakeTensorMode
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import heedful
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful.compat.xformers import memory_efficient_attention

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore::heedful.FallbackWarning")
SHAPE = 2, 4, 4, 8  # suits either layout


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """It has no memory of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        arguments, keywords = tree_map_only(cls, lambda x: x.inner, (arguments, keywords or {}))
        return operator(*arguments, **keywords)


class Hollow(Wrapper):
    """A wrapper that hands itself to the operator, and not its values."""

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        with torch._C._DisableTorchDispatch():
            return operator(*arguments, **keywords or {})


def misaligned(x):
    return torch.frombuffer(bytearray(b"\0" + x.numpy().tobytes()), dtype=x.dtype, offset=1).view(x.shape)


def with_storage(x, size):
    x.untyped_storage().resize_(size)
    return x


CONVERTED = {
    "zero": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
    "negated": lambda x: torch.complex(x, x).conj().imag,
    "subclass": lambda x: x.as_subclass(Tagged),
    "wrapper": Wrapper,
    "misaligned": misaligned,
}
REFUSED = {
    "freed": (lambda x: with_storage(x.clone(), 0), ValueError, "freed or shrunk"),
    "one element short": (lambda x: with_storage(x.clone(), x.nbytes - 4), ValueError, "freed or shrunk"),
    "short, strided": (lambda x: with_storage(x.repeat(2, 1, 1, 1)[::2], x.nbytes), ValueError, "freed or shrunk"),
    "short, offset": (lambda x: with_storage(x.repeat(2, 1, 1, 1)[2:], x.nbytes), ValueError, "freed or shrunk"),
    "freed, negated": (lambda x: with_storage(x.clone()._neg_view(), 0), ValueError, "freed or shrunk"),
    "freed subclass": (lambda x: with_storage(x.clone().as_subclass(Tagged), 0), ValueError, "freed or shrunk"),
    "sparse": (torch.Tensor.to_sparse, TypeError, "sparse"),
    "mkldnn": (torch.Tensor.to_mkldnn, TypeError, "MKL-DNN"),
    "nested": (lambda x: torch.nested.nested_tensor(list(x)), TypeError, "nested"),
    "causal bias": (lambda x: causal_lower_right(4, 4), TypeError, "CausalBias"),
    "meta": (lambda x: x.to("meta"), ValueError, "device"),
}
OPERATIONS = {
    "exact": lambda q, k, v, **options: heedful.attention(q, k, v, causal=True, **options),
    "linear": lambda q, k, v, **options: heedful.linear_attention(q, k, v, causal=True, **options),
    "neighborhood": lambda q, k, v, **options: heedful.neighborhood_attention(q, k, v, 3, **options),
}
each_operation = pytest.mark.parametrize("attend", OPERATIONS.values(), ids=OPERATIONS)


def values_of(x):
    return torch.zeros(SHAPE) + (x.inner if isinstance(x, Wrapper) else x.as_subclass(torch.Tensor))


@each_operation
@pytest.mark.parametrize("make", CONVERTED.values(), ids=CONVERTED)
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_inputs_and_gradients_are_converted(attend, make, backend):
    def results(k, d_out):
        out = attend(q, k, v, backend=backend)
        return [values_of(x) for x in (out, *torch.autograd.grad(out, (q, v), d_out))]

    q, v = (torch.randn(SHAPE, requires_grad=True) for _ in range(2))
    k, d_out = (make(torch.randn(SHAPE)) for _ in range(2))
    expected = results(values_of(k), values_of(d_out))
    assert_close(results(k, values_of(d_out)), expected)
    assert_close(results(values_of(k), d_out), expected)


@each_operation
def test_the_zero_gradients_that_autograd_makes(attend):
    def gradients(backend):
        out = attend(*inputs, backend=backend)
        (first,) = torch.autograd.grad(out.abs().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(first.square().sum(), inputs)

    inputs = [torch.randn(SHAPE, requires_grad=True) for _ in range(3)]
    assert_close(gradients("cpu"), gradients("reference"), rtol=1e-4, atol=1e-4)
    assert not any(x.any() for x in torch.autograd.grad(attend(*inputs).sgn().sum(), inputs))


@pytest.mark.parametrize("name", ["k", "bias"])
@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.parametrize("forced", [None, "native", "reference"])
def test_what_has_no_values_is_refused_by_name(name, kind, forced):
    (make, error, reason), x = REFUSED[kind], torch.randn(2, 4, 8, 8)
    with pytest.raises(error, match=f"^{name} must .*{reason}"):
        heedful.attention(**{"q": x, "k": x, "v": x, name: make(x)}, backend=forced)


@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
def test_a_causal_bias_is_refused_where_it_is_not_understood(make):
    x = torch.randn(SHAPE)
    traced = torch.jit.trace(lambda x, bias: heedful.attention(x, x, x, bias=bias), (x[0], torch.randn(1, 4, 4)))
    for call in (
        lambda: heedful.attention(x, x, x, mask=make(4, 4)),
        lambda: memory_efficient_attention(x, x, x, make(4, 4)),
        lambda: traced(x[0], make(4, 4)),
    ):
        with pytest.raises((TypeError, RuntimeError), match="CausalBias"):
            call()


def test_a_wrapper_that_keeps_its_values_back_is_refused():
    x = torch.randn(SHAPE)
    with pytest.raises(TypeError, match=r"k must be a dense tensor .* Hollow"):
        heedful.attention(x, Hollow(x), x)


@each_operation
@pytest.mark.parametrize("victim", ["k", "out", "d_out"])
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_memory_freed_before_the_backward_pass(attend, victim, backend):
    q, k, d_out = (torch.randn(SHAPE, device=DEVICE if backend == "triton" else "cpu") for _ in range(3))
    out = attend(q.requires_grad_(), k, q, backend=backend)
    with_storage({"k": k, "out": out, "d_out": d_out}[victim], 0)
    with pytest.raises((ValueError, RuntimeError), match=r"freed or shrunk|out of bounds for storage"):
        out.backward(d_out)


def test_memory_that_comes_back_in_time_is_used():
    q, k = torch.randn(SHAPE, requires_grad=True), torch.randn(SHAPE)
    out, copy = heedful.attention(q, k, k), k.clone()
    with_storage(with_storage(k, 0), k.nbytes).data.copy_(copy)
    assert_close(*(torch.autograd.grad(y.sum(), q) for y in (out, heedful.attention(q, copy, copy))))


def test_a_parameter_whose_data_was_swapped_before_the_backward_pass():
    x, bias = torch.randn(SHAPE, requires_grad=True), torch.nn.Parameter(torch.randn(2, 4, 4, 4))
    out = heedful.attention(x, x, x, bias=bias)
    bias.data = torch.empty(2, 4, 2, 2)
    with pytest.raises(ValueError, match="bias must have shape"):
        out.sum().backward()


@each_operation
def test_saved_tensors_that_come_back_in_another_form(attend):
    inputs = [torch.randn(SHAPE, requires_grad=True) for _ in range(3)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: -x.detach(), torch._neg_view):
        out = attend(*inputs)
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (out, attend(*inputs))))


@each_operation
def test_fake_tensors_give_shapes(attend):
    with FakeTensorMode():
        x = torch.randn(SHAPE, requires_grad=True)
        assert torch.autograd.grad(attend(x, x, x).sum(), x)[0].shape == SHAPE


def test_which_tensors_hold_their_values():
    x = torch.randn(SHAPE)
    for plain in x, x.mT, x[1:, :, ::2], x[:0], x[:1].expand(SHAPE), torch.nn.Parameter(x), misaligned(x):
        assert arrays.holds_its_values(plain)
        assert is_cpu_memory(plain)
    others = [
        make(x) for make in (*CONVERTED.values(), *(entry[0] for entry in REFUSED.values())) if make is not misaligned
    ]
    for other in *others, torch._to_functional_tensor(x), FakeTensorMode().from_tensor(x):
        assert not arrays.holds_its_values(other)
        assert not is_cpu_memory(other)
