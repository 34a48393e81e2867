"""The shared suite in JAX. With the backends "jax-cpu" and "jax-xla", tensors become traced JAX arrays,
and the results and gradients that JAX computes come back as tensors."""

import jax
import jax.numpy as jnp
import numpy as np
import torch


def in_jax(backend):
    return str(backend).startswith("jax-")


def to_jax(tensor):
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return jnp.asarray(tensor.float().numpy().astype(jnp.bfloat16))
    return jnp.asarray(tensor.numpy().copy())


def to_torch(array):
    if array.dtype == jnp.bfloat16:
        return torch.tensor(np.asarray(array).astype(np.float32)).bfloat16()
    return torch.tensor(np.asarray(array))


class _InJax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, trained, *tensors):
        arrays = list(map(to_jax, tensors))

        def of_trained(chosen):
            return function([chosen.get(index, array) for index, array in enumerate(arrays)])

        chosen = {index: arrays[index] for index in trained}
        outputs, ctx.pull_back = jax.vjp(of_trained, chosen) if chosen else (of_trained({}), None)
        return tuple(map(to_torch, outputs))

    @staticmethod
    def backward(ctx, *upstream):
        (gradients,) = ctx.pull_back(list(map(to_jax, upstream)))
        count = len(ctx.needs_input_grad) - 2
        return None, None, *(to_torch(gradients[index]) if index in gradients else None for index in range(count))


def through_jax(operation):
    def call(*arguments, backend=None, **options):
        if not in_jax(backend):
            return operation(*arguments, backend=backend, **options)
        leaves, tree = jax.tree.flatten((arguments, options))
        places, structures = [index for index, leaf in enumerate(leaves) if torch.is_tensor(leaf)], []

        @jax.jit
        def function(arrays):
            traced = dict(zip(places, arrays, strict=True))
            arguments, options = tree.unflatten([traced.get(index, leaf) for index, leaf in enumerate(leaves)])
            outputs, structure = jax.tree.flatten(operation(*arguments, **options, backend=backend[4:]))
            structures.append(structure)
            return outputs

        tensors = [leaves[index] for index in places]
        trained = [index for index, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()]
        outputs = _InJax.apply(function, trained, *tensors)
        return structures[0].unflatten(outputs)

    return call
