"""The engines that people generate with. Each is given a Transformers model's weights, and its job."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from heedful._tools.bench import ctranslate
from heedful._tools.bench.case import Contender, imported, quietly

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


def llama_cpp(model: Any, job: Job, weight_type: str, flash_attention: bool) -> Contender:
    library, (prompt,), threads = imported("llama_cpp", _LLAMA_CPP), job.prompt.tolist(), torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, quietly():
        _write_gguf(model, path := Path(folder, "model.gguf"), weight_type)
        options = {"n_ctx": len(prompt) + job.new_tokens, "n_threads": threads, "n_threads_batch": threads}
        engine = library.Llama(str(path), **options, flash_attn=flash_attention, use_mmap=False, verbose=False)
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
