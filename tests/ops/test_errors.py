"""Bad input is refused by name before any kernel runs."""

import math

import numpy as np
import pytest
import torch

import heedful

q, k, v = torch.zeros(2, 4, 5, 8), torch.zeros(2, 2, 7, 8), torch.zeros(2, 2, 7, 8)
packed = torch.zeros(10, 2, 8)


def bools(*shape):
    return torch.ones(shape, dtype=torch.bool)


@pytest.fixture(autouse=True)
def no_kernel_may_run(monkeypatch):
    monkeypatch.setattr("heedful._cpu.runtime.launch.run", lambda *_: pytest.fail("bad input reached a kernel"))


@pytest.mark.parametrize("function", [heedful.attention, heedful.cosine_attention, heedful.explain])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"v": v[:, :, :6]}, ValueError, "same length, got 7 and 6"),
        ({"v": v[:, :1]}, ValueError, "same number of heads, got 2 and 1"),
        ({"q": q[:, :3]}, ValueError, "divide that in q, got 2 and 3"),
        ({"q": q[..., :4]}, ValueError, "same head size, got 4 and 8"),
        ({"v": torch.zeros(2, 2, 7, 1025)}, ValueError, "from 1 to 1024"),
        ({"q": q[:, :, :1].expand(2, 4, 2**30, 8)}, ValueError, "lengths must be at most"),
        ({"q": q[0, 0]}, ValueError, "at least three axes"),
        ({"q": torch.zeros(3, 4, 5, 8)}, ValueError, "batch axes .* must broadcast"),
        ({"k": k.half()}, TypeError, "same dtype, got float32, float16, float32"),
        ({"q": q.long()}, TypeError, "q must be float32.* got int64"),
        ({"k": k.to("meta")}, ValueError, "k must be on q's device, cpu, got meta"),
        ({"v": v.numpy()}, TypeError, "v must be a PyTorch tensor.* got numpy.ndarray"),
        ({"q": q.numpy()}, TypeError, "k must be a NumPy array"),
        ({"q": q.tolist()}, TypeError, "q must be a PyTorch tensor, a JAX array or a NumPy array, got list"),
        ({"k": k.to_sparse()}, TypeError, "k must be a dense tensor"),
        ({"mask": bools(5, 6)}, ValueError, r"mask must broadcast to .*\(2, 4, 5, 7\), got \(5, 6\)"),
        ({"mask": bools(4, 5, 7)}, ValueError, r"mask must have two axes.*mask\[:, None\]"),
        ({"mask": torch.ones(5, 7)}, TypeError, "mask must be bool.* got float32.* bias"),
        ({"mask": bools(5, 7).long()}, TypeError, "mask must be bool.* got int64"),
        ({"mask": np.ones((5, 7), bool)}, TypeError, "mask must be a PyTorch tensor"),
        ({"bias": bools(5, 7)}, TypeError, "bias must be floating point, got bool.* mask"),
        ({"bias": torch.zeros(3, 1, 5, 7)}, ValueError, "bias must broadcast"),
        ({"key_mask": bools(2, 5)}, ValueError, r"key_mask must have shape .*\(2, 7\), got \(2, 5\)"),
        ({"key_mask": torch.ones(2, 7)}, TypeError, "key_mask must be bool"),
        ({"key_mask": torch.full((2, 7), 2)}, ValueError, "key_mask must hold only 0 and 1"),
        ({"causal": "yes"}, TypeError, "causal must be True or False"),
        ({"window": (-1, 0)}, ValueError, "window must be .* write None, not -1"),
        ({"window": 4}, TypeError, "window must be a pair"),
        ({"window": (1.5, 0)}, TypeError, "window must be a pair"),
        ({"q_offset": 1.0}, TypeError, "q_offset must be an integer"),
        ({"q_offset": torch.zeros(3, dtype=torch.long)}, ValueError, "q_offset must broadcast"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"scale": "big"}, TypeError, "scale must be a number"),
        ({"scale": torch.ones(2)}, ValueError, "scale must have shape .* H = 4"),
        ({"softcap": 0}, ValueError, "softcap must be a positive"),
        ({"alibi": torch.ones(2)}, ValueError, "alibi must have shape"),
        ({"alibi": torch.ones(4, requires_grad=True)}, ValueError, "alibi gets no gradient"),
        ({"sinks": torch.ones(2, 4)}, ValueError, "sinks must have shape"),
        ({"dropout": 1.5}, ValueError, r"dropout must be a probability in \[0, 1\], got 1.5"),
        ({"dropout": -0.1}, ValueError, "dropout must be a probability"),
        ({"dropout": 0.1, "seed": 0.5}, TypeError, "seed must be an integer"),
        ({"dropout": 0.1, "seed": 2**64}, ValueError, "seed must fit in 64 bits"),
        ({"dropout": 0.1, "seed": torch.zeros(2, dtype=torch.long)}, ValueError, "seed must broadcast"),
        ({"dropout": 0.1, "seed": 1, "backend": "native"}, ValueError, "'native' cannot serve.* seed"),
        ({"layout": "bshd"}, ValueError, "layout must be 'bhld'"),
        ({"return_lse": None}, TypeError, "return_lse must be True or False"),
        ({"backend": "fast"}, ValueError, "backend must be None or one of"),
        ({"backend": "xla"}, ValueError, "'xla' cannot serve"),
        ({"is_causal": True}, TypeError, "is_causal"),
    ],
)
def test_attention(function, changes, error, message):
    with pytest.raises(error, match=message):
        function(**({"q": q, "k": k, "v": v} | changes))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cu_seqlens_q": torch.tensor([0, 6, 4, 10])}, ValueError, "never fall, got 4 after 6"),
        ({"cu_seqlens_q": torch.tensor([0, 11])}, ValueError, "within the 10 packed rows, got 11"),
        ({"cu_seqlens_q": torch.tensor([4, 6])}, ValueError, "start at 0"),
        ({"cu_seqlens_q": torch.tensor([0.0, 10.0])}, TypeError, "array of integers"),
        ({"cu_seqlens_q": torch.tensor([[0, 10]])}, ValueError, r"shape \(sequences \+ 1,\)"),
        ({"cu_seqlens_k": torch.tensor([0, 4, 12])}, ValueError, "cu_seqlens_k must end within"),
        ({"cu_seqlens_k": torch.tensor([0, 10])}, ValueError, "same number of sequences, got 2 and 1"),
        ({"k": packed[:8], "v": packed[:8]}, ValueError, "cu_seqlens_k is needed"),
        ({"q": packed[None]}, ValueError, "q must be packed"),
    ],
)
def test_varlen(changes, error, message):
    good = {"q": packed, "k": packed, "v": packed, "cu_seqlens_q": torch.tensor([0, 4, 10])}
    with pytest.raises(error, match=message):
        heedful.varlen_attention(**(good | changes))


@pytest.mark.parametrize(
    ("outputs", "lses", "error", "message"),
    [
        ([], [], ValueError, "at least one"),
        ([q, q], [q[..., 0]], ValueError, "same parts"),
        ([q, k], [q[..., 0]] * 2, ValueError, "one shape"),
        ([q, q.half()], [q[..., 0]] * 2, TypeError, "one dtype"),
        ([q], [q[..., 0].mT], ValueError, r"lses\[0\] must have shape .* layout"),
        ([q], [q[..., 0].numpy()], TypeError, r"lses\[0\] must be a PyTorch tensor"),
    ],
)
def test_merge(outputs, lses, error, message):
    with pytest.raises(error, match=message):
        heedful.merge_attention(outputs, lses)


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (10**6, ValueError), (1.5, TypeError)])
def test_thread_count(count, error):
    with pytest.raises(error, match="must be"):
        heedful.set_num_threads(count)
