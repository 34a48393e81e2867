"""The engines that people generate with. Each is given a Transformers model's weights, and its job."""

import ctypes
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from heedful._tools.bench import ctranslate
from heedful._tools.bench.case import Contender, Unavailable, imported, quietly

_LLAMA_CPP = "heedful[llama-cpp]"


class Job(NamedTuple):
    """Greedy generation. A contender's checked result is the logits of its first new token."""

    prompt: Tensor  # tokens, or Whisper's features
    new_tokens: int
    is_prefilled: bool  # all of the prompt but its last token is already in the cache
    start: list[int] | None = None  # the tokens that give Whisper its task


def _gguf_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    gguf, config = imported("gguf", _LLAMA_CPP), model.config
    names = gguf.get_tensor_name_map(getattr(gguf.MODEL_ARCH, config.model_type.upper()), config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # There, llama.cpp turns neighbouring features together, and Transformers a head's two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        yield names.get_name(name, try_suffixes=(".weight",)), weight.detach().float()


def _write_gguf(model: Any, path: Path, weight_type: str) -> None:
    gguf, config = imported("gguf", _LLAMA_CPP), model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "key_length": config.head_dim,
        "value_length": config.head_dim,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
        "tokenizer_model": "none",
    }
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    for name, weight in _gguf_weights(model):
        kind = gguf.GGMLQuantizationType[weight_type if weight.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama(model: Any, weight_type: str, context: int, **options: Any) -> tuple[Any, Any]:
    """The library, and the model in it."""
    library, threads = imported("llama_cpp", _LLAMA_CPP), torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, quietly():
        _write_gguf(model, path := Path(folder, "model.gguf"), weight_type)
        options |= {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads}
        return library, library.Llama(str(path), **options, use_mmap=False, verbose=False)


def llama_cpp(model: Any, job: Job, weight_type: str, flash_attention: bool) -> Contender:
    (prompt,) = job.prompt.tolist()
    library, engine = _llama(model, weight_type, len(prompt) + job.new_tokens, flash_attn=flash_attention)
    known = len(prompt) - 1 if job.is_prefilled else 0
    engine.eval(prompt[:known])

    def logits_after(tokens: list[int]) -> Any:
        engine.eval(tokens)
        return np.ctypeslib.as_array(library.llama_get_logits_ith(engine.ctx, -1), (model.config.vocab_size,))

    def generate(new_tokens: int) -> list[Tensor]:
        engine.n_tokens = known
        logits = logits_after(prompt[known:])
        for _ in range(new_tokens - 1):
            logits = logits_after([int(logits.argmax())])
        return [torch.tensor(logits)[None]]

    return Contender(lambda: generate(job.new_tokens), lambda: generate(1), own_allocator=True)


def _fill_with_one_token(library: Any, engine: Any, config: Any, count: int) -> None:
    """Its cache, through the state that it saves: a header, an entry per token, and each layer's keys and values."""
    states = []
    for _ in range(2):
        engine.eval([1])
        states.append(state := (ctypes.c_uint8 * library.llama_state_seq_get_size(engine.ctx, 0))())
        library.llama_state_seq_get_data(engine.ctx, state, len(state), 0)
    one, stores = bytes(states[0]), 2 * config.num_hidden_layers
    row = config.num_key_value_heads * config.head_dim // 32 * 34
    rows_start, entry_end = len(one) - stores * (12 + row), 16 + len(states[1]) - len(one) - stores * row
    parts = [one[:12], struct.pack("I", count)]
    parts += [struct.pack("i", position) + one[20:entry_end] for position in range(count)]
    parts.append(one[entry_end:rows_start])
    parts += [one[at : at + 12] + one[at + 12 : at + 12 + row] * count for at in range(rows_start, len(one), 12 + row)]
    state = (ctypes.c_uint8 * sum(map(len, parts))).from_buffer_copy(b"".join(parts))
    if not library.llama_state_seq_set_data(engine.ctx, state, len(state), 0):
        raise Unavailable("this release of llama.cpp saves its cache in another form")


def llama_cpp_with_8_bit_cache(model: Any, job: Job) -> Contender:
    known, eight_bits = job.prompt.shape[1] - 1, int(imported("gguf", _LLAMA_CPP).GGMLQuantizationType.Q8_0)
    library, engine = _llama(
        model, "Q8_0", known + 1 + job.new_tokens, flash_attn=True, type_k=eight_bits, type_v=eight_bits
    )
    _fill_with_one_token(library, engine, model.config, known)

    def generate() -> list[Tensor]:
        engine.n_tokens = known
        for _ in range(job.new_tokens):
            engine.eval([1])
        return []

    return Contender(generate, own_allocator=True, same_function=False)


def llama_cpp_together(model: Any, prompts: list[list[int]], new_tokens: int, flash_attention: bool) -> Contender:
    """Each step decodes all the prompts, which have one length."""
    samples, length = len(prompts), len(prompts[0])
    library, engine = _llama(model, "Q8_0", length, flash_attn=flash_attention)
    settings, batch = engine.context_params, library.llama_batch_init(samples * length, 0, 1)
    settings.n_seq_max, settings.n_ctx = samples, samples * (length + new_tokens)
    settings.n_batch = settings.n_ubatch = samples * length
    settings.kv_unified = True  # a tenth faster
    context = library.llama_init_from_model(engine.model, settings)

    def step(rows: list[list[int]], first: int) -> list[list[int]]:
        batch.n_tokens, width = samples * len(rows[0]), len(rows[0])
        for index, token in enumerate(token for row in rows for token in row):
            batch.token[index], batch.pos[index], batch.n_seq_id[index] = token, first + index % width, 1
            batch.seq_id[index][0], batch.logits[index] = index // width, index % width == width - 1
        if library.llama_decode(context, batch):
            raise Unavailable("llama.cpp could not decode the batch")
        logits = np.ctypeslib.as_array(library.llama_get_logits(context), (samples, model.config.vocab_size))
        return logits.argmax(1)[:, None].tolist()

    def generate(engine: Any = engine) -> list[Tensor]:
        library.llama_memory_clear(library.llama_get_memory(context), False)
        rows = step(prompts, 0)
        for position in range(length, length + new_tokens - 1):
            rows = step(rows, position)
        return []

    return Contender(generate, own_allocator=True, same_function=False)


def ctranslate2_int8(checkpoint: str, config: Any, job: Job) -> Contender:
    spell = imported("transformers").AutoTokenizer.from_pretrained(checkpoint).convert_ids_to_tokens
    work: tuple[Any, ...]
    if job.start:
        kind, work = "models.Whisper", (ctranslate.transcribe, job.prompt.numpy(), job.start, config.eos_token_id)
    elif config.is_encoder_decoder:
        kind, work = "Translator", (ctranslate.translate, spell(job.prompt[0].tolist()))
    else:
        words, known = spell(job.prompt[0].tolist()), -1 if job.is_prefilled else 0
        kind, work = "Generator", (ctranslate.generate, words[:known], words[known:])
    call = ctranslate.started(checkpoint, kind)

    def first_logits() -> list[Tensor]:
        logits = torch.from_numpy(call(*work, 1, return_logits_vocab=True)).view(1, -1)
        return [logits.where(logits > -1e30, logits.median())]  # the end of the text is forbidden

    return Contender(lambda: call(*work, job.new_tokens) or [], first_logits, own_allocator=True)
