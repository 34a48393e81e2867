"""A checkpoint repeats each call of a Performer layer with the projection that the call had, or raises."""

import copy
import functools
import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from heedful.compat import performer as compat
from heedful.nn import PerformerAttention, _repeats

each_kind = pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])


def small(interval):
    return PerformerAttention(8, 1, num_features=8, redraw_interval=interval)


def assert_same_gradients(layer, train, **options):
    """`train(layer, call, x)` runs a layer through `call`, and then the backward pass."""
    x, found = torch.randn(300, 1, 4, 8), []
    for call in functools.partial(checkpoint, **options), lambda function, x: function(x):
        own, leaf = copy.deepcopy(layer), x.clone().requires_grad_()
        train(own, call, leaf)
        found.append((leaf.grad, [weight.grad for weight in own.parameters()]))
    assert found[1][0].any()
    torch.testing.assert_close(*found)


def calls_then_backward(count):
    return lambda layer, call, x: sum(call(layer, each).square().sum() for each in x[:count]).backward()


@each_kind
def test_many_calls_across_several_redraws(reentrant):
    assert_same_gradients(small(20), calls_then_backward(300), use_reentrant=reentrant)


@each_kind
def test_several_calls_in_one_checkpoint_and_nested_checkpoints(reentrant):
    def train(layer, call, x):
        call(lambda y: layer(call(layer, call(lambda z: layer(layer(z)), y))), x[0]).sum().backward()

    assert_same_gradients(small(1), train, use_reentrant=reentrant)


@each_kind
@pytest.mark.parametrize("mode", ["scheduled", "never", "eval"])
@pytest.mark.parametrize("change", ["redraw", "load", "data"])
def test_a_change_between_the_two_passes(change, mode, reentrant):
    other = small(None).projection

    def train(layer, call, x):
        for each in x[:3]:
            loss = call(layer, each).square().sum() + call(layer, -each).sum()
            if change == "load":
                layer.load_state_dict({"projection": layer.projection + other}, strict=False)
            elif change == "data":
                layer.projection.data.add_(other)
            else:
                layer.redraw()
            loss.backward()

    assert_same_gradients(small(None if mode == "never" else 99).train(mode != "eval"), train, use_reentrant=reentrant)


@each_kind
def test_training_without_the_random_state_goes_through_its_redraws(reentrant):
    def train(layer, call, x):
        losses = []  # as a user might keep them
        for each in x[:7]:
            call(layer, each)  # a call that has no backward pass
            losses.append(call(layer, each).square().sum())
            losses[-1].backward()

    assert_same_gradients(small(3), train, use_reentrant=reentrant, preserve_rng_state=False)


def with_equal_seeds(layer, call, x):
    sum((torch.manual_seed(0), call(layer, each).sum())[1] for each in x[:5]).backward()


@pytest.mark.parametrize(("train", "preserves"), [(calls_then_backward(5), False), (with_equal_seeds, True)])
def test_calls_that_the_random_state_does_not_tell_apart(train, preserves):
    assert_same_gradients(small(2), train, use_reentrant=True, preserve_rng_state=preserves)
    with pytest.raises(RuntimeError, match=r"checkpointing .* cannot tell"):
        assert_same_gradients(small(2), train, use_reentrant=False, preserve_rng_state=preserves)


@each_kind
def test_a_redraw_of_the_stand_ins_stack_between_the_two_passes(reentrant):
    def train(model, call, x):
        loss = call(model, x[0]).square().sum()
        model.net.layers[0][0].fn.fast_attention.redraw_projection_matrix()
        loss.backward()

    assert_same_gradients(compat.Performer(8, 1, 1, 8), train, use_reentrant=reentrant)


@each_kind
def test_a_redraw_of_the_stand_ins_bare_attention(reentrant):
    layer, x = compat.FastAttention(8), torch.randn(1, 1, 4, 8, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x, x, x).square().sum(), x)
    loss = checkpoint(layer, x, x, x, use_reentrant=reentrant).square().sum()
    layer.redraw_projection_matrix()
    loss.backward()
    torch.testing.assert_close(x.grad, expected)


@each_kind
def test_no_copy_outlives_its_graph(reentrant):
    layer, x = small(1), torch.randn(1, 4, 8, requires_grad=True)
    for _ in range(20):
        checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
        checkpoint(layer, x, use_reentrant=reentrant)
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is _repeats._Copy]
