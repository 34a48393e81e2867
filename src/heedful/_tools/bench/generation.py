"""The cases of `generate`. A model is a checkpoint, which is downloaded, or has random weights."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from heedful._cpu.products.choice import product_for
from heedful._cpu.products.formats import FORMATS
from heedful._frameworks.torch.arrays import DTYPE_NAMES
from heedful._models import accelerate
from heedful._models.weights.kinds import share_read, weight_names
from heedful._models.weights.quantizing import bytes_read
from heedful._tools.bench import generators
from heedful._tools.bench.case import Contender, Workload, imported
from heedful._tools.bench.embeddings import prose
from heedful._tools.bench.generators import Job
from heedful._tools.bench.random_models import FAMILIES, HYBRID, MIXTURE, NARROW, NO_LAYERS, QWEN, RandomModel

SMOL, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
FLAN_T5, WHISPER = "google/flan-t5-small", "openai/whisper-tiny"
_KINDS = {FLAN_T5: "AutoModelForSeq2SeqLM", WHISPER: "AutoModelForSpeechSeq2Seq"}
_TRANSCRIBE_ENGLISH = [50258, 50259, 50359, 50363]  # without timestamps
_LEAST_COSINES = {"int4": 0.7}  # of the first logits to float32's, unless it is 0.9
_LLAMA_CPP_TYPES = {"bfloat16": "F16", "int8": "Q8_0", "int4": "Q4_0"}


def pretrained(checkpoint: str) -> Any:
    library = imported("transformers")
    library.logging.disable_progress_bar()
    library.logging.set_verbosity_error()
    return getattr(library, _KINDS.get(checkpoint, "AutoModelForCausalLM")).from_pretrained(checkpoint).float()


def prose_tokens(checkpoint: str, count: int) -> Tensor:
    tokenizer = imported("transformers").AutoTokenizer.from_pretrained(checkpoint)
    return tokenizer(" ".join(prose()[: 200 + count // 16]), return_tensors="pt").input_ids[0, :count]


def in_transformers(model: Any, job: Job, cache: Any = None) -> Contender:
    """A job that is prefilled may bring its cache."""
    prompt, given = job.prompt, dict[str, Any]()
    if job.start:
        given["decoder_input_ids"] = torch.tensor([job.start])
    if job.is_prefilled:
        with torch.no_grad():
            given["cache"] = cache = cache or model.base_model(prompt[:, :-1]).cache
        # A recurrent or sliding layer cannot be cropped, so its states are put back.
        states = {
            index: copy.deepcopy(x)
            for index, x in enumerate(cache.layers)
            if hasattr(x, "recurrent_states") or hasattr(x, "past") or x.is_sliding
        }

    def generate(count: int, **options: Any) -> Any:
        # Whisper's own `generate` would choose the task itself, and might decode again.
        run = functools.partial(imported("transformers").GenerationMixin.generate, model)
        out = run(prompt, **given, max_new_tokens=count, eos_token_id=None, do_sample=False, **options)
        for index, layer in enumerate(cache.layers if job.is_prefilled else ()):
            if index in states:
                cache.layers[index] = copy.deepcopy(states[index])
            else:
                layer.crop(-count)
        return out

    return Contender(
        lambda: [generate(job.new_tokens)], lambda: generate(1, return_dict_in_generate=True, output_logits=True).logits
    )


def _multiplied_weights(module: Any) -> int:
    """For one token."""
    parts = (part for part in module.modules() if not isinstance(part, torch.nn.Embedding))
    return sum(int(share_read(part) * getattr(part, name).numel()) for part in parts for name in weight_names(part))


@dataclass(frozen=True)
class GenerationCase:
    model: str | RandomModel
    precision: str
    length: int  # of the prompt; for Whisper, the positions of 30 seconds
    new_tokens: int
    is_prefilled: bool = False
    batch: int = 1

    @property
    def description(self) -> str:
        if self.is_prefilled:
            job = f"decoding {self.new_tokens} tokens after {self.length}"
        else:
            job = f"{'30 s' if self.model == WHISPER else f'{self.length} tokens'} in and {self.new_tokens} out"
        name = self.model.description if isinstance(self.model, RandomModel) else self.model.split("/")[-1]
        return f"{name} in {self.precision}, {job}" + f", batch {self.batch}" * (self.batch > 1)

    def _model_and_prompt(self) -> tuple[Any, Tensor]:
        imported("transformers").logging.set_verbosity_error()
        shape = self.batch, self.length
        if isinstance(self.model, RandomModel):
            model = self.model.build()
            return model, torch.randint(model.config.vocab_size, shape)
        model = pretrained(self.model)
        if self.model == WHISPER:
            return model, torch.randn(self.batch, model.config.num_mel_bins, 2 * self.length) / 2
        return model, prose_tokens(self.model, self.batch * self.length).view(shape)

    def _engines(self, model: Any, job: Job) -> dict[str, Callable[[], Contender]]:
        engines: dict[str, Callable[[], Contender]] = {}
        if self.model in (SMOL, QWEN) and self.precision != "float32":
            kind = _LLAMA_CPP_TYPES[self.precision]
            for suffix, is_flash in ("", False), ("-flash", True):  # which is faster depends on the case
                engines[f"llama.cpp-{kind}{suffix}"] = functools.partial(
                    generators.llama_cpp, model, job, kind, is_flash
                )
        if self.precision == "int8" and isinstance(self.model, str):
            engines["ctranslate2-int8"] = functools.partial(generators.ctranslate2_int8, self.model, model.config, job)
        if self.model == NARROW:
            bare = in_transformers(NO_LAYERS.build(), job)
            engines["no-layers"] = lambda: Contender(bare.run, same_function=False)
        return engines

    def prepare(self, quick: bool) -> Workload:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            original, prompt = self._model_and_prompt()
        job = Job(prompt, self.new_tokens, self.is_prefilled, _TRANSCRIBE_ENGLISH if self.model == WHISPER else None)
        quantize: Any = self.precision if self.precision in FORMATS else None
        # These language models are published in bfloat16, and keep that beside int8.
        is_half = self.model in (SMOL, QWEN, HYBRID) and self.precision != "float32"
        stock = copy.deepcopy(original).bfloat16() if is_half else original
        fast = accelerate(copy.deepcopy(stock), quantize=quantize)
        contenders = {"heedful": lambda: in_transformers(fast, job), "sdpa": lambda: in_transformers(stock, job)}
        if quantize == "int4":
            in_int8 = in_transformers(accelerate(copy.deepcopy(stock), quantize="int8"), job)
            contenders["heedful-int8"] = lambda: in_int8
        if self.batch > 1:
            alone = in_transformers(fast, job._replace(prompt=prompt[:1]))
            contenders["heedful-batch-1"] = lambda: Contender(alone.run, same_function=False)
        elif not quick:
            contenders |= self._engines(original, job)

        weights, reader = _multiplied_weights(original), original.get_encoder()
        reading = _multiplied_weights(reader if original.config.is_encoder_decoder else original.base_model)
        writing = weights - reading * original.config.is_encoder_decoder
        flops = 2 * self.batch * (reading * self.length * (not self.is_prefilled) + writing * self.new_tokens)
        # The limit of decoding is to read as many bytes as the weights have, once for each token.
        streamed = [torch.ones(bytes_read(fast) // 4)] * self.new_tokens * self.is_prefilled
        first_logits = in_transformers(original, job._replace(is_prefilled=False)).checked_run
        assert first_logits is not None
        product = "int8" if quantize else product_for(DTYPE_NAMES[stock.dtype])
        return Workload(
            contenders, flops, 1 - _LEAST_COSINES.get(self.precision, 0.9), streamed, product, first_logits()[0]
        )


def _decoding(model: str | RandomModel, precision: str, length: int = 512, batch: int = 1) -> GenerationCase:
    return GenerationCase(model, precision, length, 32, is_prefilled=True, batch=batch)


CASES = {
    "smol-float32": _decoding(SMOL, "float32"),
    **{
        name: case
        for precision in ("bfloat16", "int8")
        for name, case in {
            f"smol-{precision}": _decoding(SMOL, precision),
            f"smol-{precision}-2k": _decoding(SMOL, precision, 2048),
            f"smol-{precision}-batch": _decoding(SMOL, precision, 128, batch=8),
            f"smol-{precision}-prefill": GenerationCase(SMOL, precision, 512, 1),
            f"qwen-{precision}": _decoding(QWEN, precision),
        }.items()
    },
    "smol-int4": _decoding(SMOL, "int4"),
    "smol-int4-prefill": GenerationCase(SMOL, "int4", 512, 1),
    "qwen-int4": _decoding(QWEN, "int4"),
    **{f"mixture-{precision}": _decoding(MIXTURE, precision, 128) for precision in ("float32", "int8", "int4")},
    "mixture-int8-prefill": GenerationCase(MIXTURE, "int8", 512, 1),
    "qwen3.5-prefill": GenerationCase(HYBRID, "bfloat16", 2048, 1),
    "qwen3.5-bfloat16": _decoding(HYBRID, "bfloat16"),
    "qwen3.5-int8": _decoding(HYBRID, "int8"),
    **{f"family-{name}": _decoding(model, "float32", 128) for name, model in FAMILIES.items()},
    "narrow": GenerationCase(NARROW, "float32", 8, 200),
    "distilgpt2": GenerationCase(DISTILGPT2, "float32", 400, 48),
    "flan-t5": GenerationCase(FLAN_T5, "float32", 400, 48),
    "flan-t5-int8": GenerationCase(FLAN_T5, "int8", 400, 48),
    "whisper-int8": GenerationCase(WHISPER, "int8", 1500, 48),
}
