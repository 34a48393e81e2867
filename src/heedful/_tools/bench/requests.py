"""The cases of many requests, on SmolLM2 in int8. Each contender has its own way to do the job."""

import random
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from heedful._models import accelerate
from heedful._tools.bench import generators
from heedful._tools.bench.case import Case, Contender, Workload, imported
from heedful._tools.bench.generation import SMOL, pretrained, prose_tokens

Request = tuple[list[int], int]  # its prompt, and how many tokens it asks for
Ways = dict[str, Callable[[], Contender]]
_BATCH = 8


def _requests(sizes: list[tuple[int, int]]) -> list[Request]:
    prompts = prose_tokens(SMOL, sum(length for length, _ in sizes)).split([length for length, _ in sizes])
    return [(prompt.tolist(), new_tokens) for prompt, (_, new_tokens) in zip(prompts, sizes, strict=True)]


def _way(run: Callable[[], Any]) -> Callable[[], Contender]:
    return lambda: Contender(lambda: run() and [], same_function=False)


def _greedy(**options: Any) -> Any:
    return imported("transformers").GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0, **options)


def _in_static_batches(model: Any, requests: list[Request]) -> bool:
    for first in range(0, len(requests), _BATCH):
        prompts, counts = zip(*requests[first : first + _BATCH], strict=True)
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(x) for x in prompts], True, -1, "left")
        model.generate(
            ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=max(counts), eos_token_id=None, pad_token_id=0
        )
    return True


def _served(model: Any, requests: list[Request]) -> Callable[[], bool]:
    """By a manager that goes on running, as a server's does. It keeps no prompt for the next round."""
    settings = imported("transformers").ContinuousBatchingConfig(allow_block_sharing=False)
    manager = model.init_continuous_batching(_greedy(), settings)

    def run() -> bool:
        for prompt, new_tokens in requests:
            manager.add_request(prompt, max_new_tokens=new_tokens)
        for error in filter(None, [manager.get_result().error for _ in requests]):
            raise RuntimeError(error)
        return True

    starter = threading.Thread(target=manager.start, daemon=True)  # so is the manager's, which then lets Python exit
    starter.start()
    starter.join()
    weakref.finalize(run, manager.stop).atexit = False
    return run


def _one_batch(model: Any, quick: bool) -> Ways:
    requests = _requests([(32, 32)] * _BATCH)
    prompts = [prompt for prompt, _ in requests]
    return {
        "heedful": _way(lambda: model.generate_batch(prompts, _greedy(max_new_tokens=32), progress_bar=False)),
        "static-batch": _way(lambda: _in_static_batches(model, requests)),
    }


def _mixed(model: Any, quick: bool) -> Ways:
    draw = random.Random(0)
    requests = _requests([(draw.randint(16, 256), draw.randint(8, 128)) for _ in range(32)])
    return {
        "heedful": _way(_served(model, requests)),
        "static-batches": _way(lambda: _in_static_batches(model, requests)),
    }


def _clients(model: Any, quick: bool) -> Ways:
    requests = _requests([(32, 96)] * _BATCH)
    ways = {
        "heedful": _way(_served(model, requests)),
        "static-batch": _way(lambda: _in_static_batches(model, requests)),
    }
    for name, is_flash in {} if quick else {"llama.cpp-Q8_0": False, "llama.cpp-Q8_0-flash": True}.items():
        ways[name] = lambda is_flash=is_flash: generators.llama_cpp_together(
            model, [x for x, _ in requests], 96, is_flash
        )  # type: ignore[misc]
    return ways


def _samples(model: Any, quick: bool) -> Ways:
    prompt, options = prose_tokens(SMOL, 1024)[None], {"max_new_tokens": 32, "do_sample": True, "eos_token_id": None}
    return {
        "heedful": _way(lambda: len(model.generate(prompt, num_return_sequences=_BATCH, **options))),
        "one-sample": _way(lambda: len(model.generate(prompt, **options))),
    }


def _top_p(model: Any, quick: bool) -> Ways:
    prompt, options = prose_tokens(SMOL, 32)[None], {"max_new_tokens": 64, "eos_token_id": None}
    return {
        "heedful": _way(lambda: len(model.generate(prompt, do_sample=True, top_p=0.9, top_k=0, **options))),
        "greedy": _way(lambda: len(model.generate(prompt, do_sample=False, **options))),
    }


@dataclass(frozen=True)
class RequestsCase:
    ways: Callable[[Any, bool], Ways]
    job: str

    @property
    def description(self) -> str:
        return f"SmolLM2 in int8, {self.job}"

    def prepare(self, quick: bool) -> Workload:
        return Workload(
            self.ways(accelerate(pretrained(SMOL).bfloat16(), quantize="int8"), quick), 0, 0, product="int8"
        )


CASES: dict[str, Case] = {
    "requests-batch": RequestsCase(_one_batch, "generate_batch of 8 prompts of 32, with 32 new tokens"),
    "requests-mixed": RequestsCase(_mixed, "continuous batching of 32 prompts of 16 to 256, with 8 to 128 new tokens"),
    "requests-clients": RequestsCase(_clients, "continuous batching of 8 prompts of 32, with 96 new tokens"),
    "requests-samples": RequestsCase(_samples, "8 samples of 32 tokens after a prompt of 1,024"),
    "requests-top-p": RequestsCase(_top_p, "sampling 64 tokens with top-p 0.9"),
}
