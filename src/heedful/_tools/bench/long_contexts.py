"""The cases of long contexts: attention over chosen keys, and models with `attention="int8"` or linearized."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch

from heedful._models import accelerate, linearize
from heedful._models.weights.quantizing import bytes_read
from heedful._ops.attention import attention
from heedful._ops.attention.cpu.int8.layout import SEGMENT_KEYS, segment_bytes
from heedful._ops.sparse import sparse_attention
from heedful._tools.bench import generators
from heedful._tools.bench.case import Case, Contender, Workload, imported, normal_tensors, with_gradients
from heedful._tools.bench.generation import SMOL, in_transformers, pretrained, prose_tokens
from heedful._tools.bench.generators import Job
from heedful._tools.bench.random_models import QWEN
from heedful._tools.diagnose.checks import TOLERANCES

_NEW_TOKENS = 16


@dataclass(frozen=True)
class SparseCase:
    shape: tuple[int, int, int, int]
    chosen: int
    train: bool = False

    @property
    def description(self) -> str:
        passes = "forward + backward" if self.train else "forward"
        return f"({','.join(map(str, self.shape))}) 1 key head, {self.chosen} keys for each query, {passes}"

    def prepare(self, quick: bool) -> Workload:
        (batch, heads, length, dim), normal = self.shape, normal_tensors("float32", self.train)
        inputs = q, k, v = normal(*self.shape), normal(batch, 1, length, dim), normal(batch, 1, length, dim)
        indices, d_out = normal(batch, 1, length, length).topk(self.chosen).indices, normal(*self.shape).detach()
        mask = torch.zeros(batch, 1, length, length, dtype=torch.bool).scatter_(-1, indices, True)
        sdpa = torch.nn.functional.scaled_dot_product_attention
        ways = {
            "heedful": lambda: sparse_attention(q, k, v, indices),
            "sdpa": lambda: sdpa(q, k, v, mask, enable_gqa=True),
            "heedful-dense-mask": lambda: attention(q, k, v, mask=mask),
        }

        def contender(attend: Any) -> Contender:
            return Contender(lambda: with_gradients(attend(), inputs, d_out))

        contenders = {name: functools.partial(contender, attend) for name, attend in ways.items()}
        return Workload(
            contenders, (6 if self.train else 2) * 2 * batch * heads * length * self.chosen * dim, TOLERANCES["float32"]
        )


@dataclass(frozen=True)
class LongPromptCase:
    length: int
    dtype: str

    @property
    def description(self) -> str:
        return f'SmolLM2 in int8 beside {self.dtype}, with attention="int8", a prompt of {self.length}'

    def prepare(self, quick: bool) -> Workload:
        model, job = (
            pretrained(SMOL).to(getattr(torch, self.dtype)),
            Job(prose_tokens(SMOL, self.length)[None], 1, False),
        )
        fast, plain = (
            in_transformers(accelerate(copy.deepcopy(model), quantize="int8", attention=x), job) for x in ("int8", None)
        )
        config, weights = model.config, sum(x.numel() for x in model.model.layers.parameters())
        flops = 2 * self.length * (weights + config.num_hidden_layers * config.hidden_size * self.length)
        return Workload({"heedful": lambda: fast, "heedful-float-attention": lambda: plain}, flops, 0.2, product="int8")


@dataclass(frozen=True)
class LongCacheCase:
    """Its caches are filled with noise, since the prompt would take minutes."""

    length: int

    @property
    def description(self) -> str:
        return f'{QWEN.description} in int8, with attention="int8", decoding {_NEW_TOKENS} tokens after {self.length}'

    def prepare(self, quick: bool) -> Workload:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = QWEN.build().bfloat16()
        config, normal = model.config, normal_tensors("bfloat16", trained=False)
        job, heads, dim = (
            Job(torch.ones(1, self.length, dtype=torch.long), _NEW_TOKENS, True),
            config.num_key_value_heads,
            config.head_dim,
        )
        noise = normal(2, 1, heads, self.length - 1, dim)

        def contender(attention: Any) -> Contender:
            cache = imported("transformers").DynamicCache(config=config)
            for layer in range(config.num_hidden_layers):
                cache.update(*noise, layer)
            return in_transformers(accelerate(copy.deepcopy(model), quantize="int8", attention=attention), job, cache)

        contenders = {"heedful": lambda: contender("int8"), "heedful-bfloat16-cache": lambda: contender(None)}
        if not quick:
            contenders["llama.cpp-Q8_0"] = lambda: generators.llama_cpp_with_8_bit_cache(model, job)
        cached = (
            config.num_hidden_layers * heads * sum(segment_bytes(SEGMENT_KEYS, dim, dim)) * self.length // SEGMENT_KEYS
        )
        read = cached + bytes_read(accelerate(copy.deepcopy(model), quantize="int8"))
        return Workload(contenders, 0, 0.2, [torch.ones(read // 4)] * _NEW_TOKENS, "int8")


@dataclass(frozen=True)
class LinearizedCase:
    """Its fit is brief, since the maps' values do not change the time."""

    length: int
    is_decoding: bool

    @property
    def description(self) -> str:
        job = f"decoding {4 * _NEW_TOKENS} tokens after" if self.is_decoding else "a prompt of"
        return f"SmolLM2 in int8, linearized, {job} {self.length}"

    def prepare(self, quick: bool) -> Workload:
        model, ids = pretrained(SMOL), prose_tokens(SMOL, self.length)[None]
        linear = accelerate(linearize(copy.deepcopy(model), data=[{"input_ids": ids[:, :80]}]), quantize="int8")

        def contender(model: Any, prompt: torch.Tensor) -> Contender:
            job = Job(prompt, 4 * _NEW_TOKENS if self.is_decoding else 1, self.is_decoding)
            return Contender(in_transformers(model, job).run, same_function=False)

        contenders = {"heedful": lambda: contender(linear, ids)}
        if self.is_decoding:
            contenders["heedful-after-512"] = lambda: contender(linear, ids[:, :512])
            return Workload(contenders, 0, 0, [torch.ones(bytes_read(linear) // 4)] * 4 * _NEW_TOKENS, "int8")
        contenders["heedful-exact"] = lambda: contender(accelerate(model, quantize="int8"), ids)
        flops = 2 * self.length * sum(x.numel() for x in model.model.layers.parameters())
        return Workload(contenders, flops, 0, product="int8")


CASES: dict[str, Case] = {
    "sparse": SparseCase((1, 8, 4096, 64), 128),
    "sparse-train": SparseCase((1, 8, 4096, 64), 128, train=True),
    "smol-8k-prefill": LongPromptCase(8192, "float32"),
    "smol-8k-prefill-bfloat16": LongPromptCase(8192, "bfloat16"),
    "qwen-16k": LongCacheCase(16384),
    "linearized-smol-8k-prefill": LinearizedCase(8192, False),
    "linearized-smol-16k": LinearizedCase(16384, True),
}
