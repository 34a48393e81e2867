"""Which weights are packed, and in which format."""

import time
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from torch import nn

from heedful._cpu.products.formats import FORMATS, INT8, Format
from heedful._cpu.runtime.notice import notify
from heedful._models.patches import Changes, memory_of
from heedful._models.transformers.stock import is_pretrained
from heedful._models.weights.copies import QUANTIZES, chosen_format, copy_of, expect_copies
from heedful._models.weights.kinds import is_experts, is_packable, share_read, weight_names
from heedful._models.weights.matrices import Packed
from heedful._models.weights.tensors import PackedWeight

_NOTICEABLE_SECONDS = 1.0
_LEAST_VOCABULARY = 1 << 14  # a smaller table is probably of positions
_LARGE_SHARE = 0.002  # of a model's weights


class Choice(NamedTuple):
    path: str  # the weight's full name
    owner: nn.Module
    name: str
    form: Format

    @property
    def weight(self) -> Any:
        return getattr(self.owner, self.name)


def _vocabulary_weights(model: Any) -> set[int]:
    """The ids of those that have a row for each token."""
    modules = [x for x in model.modules() if isinstance(x, nn.Embedding) and x.num_embeddings >= _LEAST_VOCABULARY]
    for part in filter(is_pretrained, model.modules()):
        for find in part.get_input_embeddings, part.get_output_embeddings:
            try:
                modules.append(find())
            except (NotImplementedError, AttributeError):  # it has no tokens
                continue
    tables = {id(x.weight) for x in model.modules() if isinstance(x, nn.Embedding)}
    tied = {id(x.weight) for x in model.modules() if isinstance(x, nn.Linear)} & tables
    return tied | {id(x.weight) for x in modules if isinstance(x, nn.Embedding | nn.Linear)}


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    """The linear layers beside a mixture's experts that score them, or gate a shared one."""
    for parent in model.modules():
        for count in {len(x.down_proj) for x in parent.children() if is_experts(x)}:  # type: ignore[arg-type]
            scorers = (x for child in parent.children() for x in (child, *child.children()) if isinstance(x, nn.Linear))
            yield from (x for x in scorers if x.out_features in (1, count))


def choices(model: nn.Module, form: Format) -> list[Choice]:
    """An error in the embedding or the head costs most, so those keep 8 bits. Routers and adapters stay as they are."""
    vocabulary, routers, found = _vocabulary_weights(model), set(_routers(model)), []
    for path, module in model.named_modules():
        for name in weight_names(module) if module not in routers and "lora_" not in path else ():
            is_of_vocabulary = id(getattr(module, name)) in vocabulary
            if is_of_vocabulary or not isinstance(module, nn.Embedding):
                found.append(Choice(f"{path}.{name}".lstrip("."), module, name, INT8 if is_of_vocabulary else form))
    return found


def check(model: nn.Module, quantize: Any) -> None:
    if not (quantize is None or (isinstance(quantize, str) and quantize in FORMATS)):
        raise ValueError(f"quantize must be {', '.join(map(repr, FORMATS))} or None, got {quantize!r}")
    for path, owner, name, form in choices(model, FORMATS[quantize]) if quantize else ():
        weight = getattr(owner, name)
        if not weight.is_cpu:
            raise ValueError(
                f"quantize={quantize!r} runs on the CPU, but {path} is on {weight.device}; move the model there first"
            )
        if type(weight) is PackedWeight and weight.packed.form != form:
            raise ValueError(
                f"quantize={quantize!r} needs the originals, but {path} is packed in {weight.packed.form.name}"
            )


def choose(changes: Changes, model: nn.Module, quantize: str | None) -> None:
    if quantize is None:
        return
    chosen, start = (
        [x for x in choices(model, FORMATS[quantize]) if type(x.weight) is not PackedWeight],
        time.perf_counter(),
    )
    for _, module, _, form in chosen:
        if chosen_format(module) != form:
            changes.set(module, module, QUANTIZES, form.name)
        if isinstance(module, nn.Embedding):
            changes.patch(module, "embedding")
    expect_copies([choice.owner for choice in chosen])
    copies = {copy_of(choice.owner, choice.name) for choice in chosen} - {None}
    if (seconds := time.perf_counter() - start) > _NOTICEABLE_SECONDS and copies:
        size = sum(copy.packed.memory.nbytes for copy in copies if copy)
        notify(f"made {quantize} copies of {len(copies)} weights in {seconds:.1f} s; they take {size / 1e6:,.0f} MB")


def held_packed(owner: nn.Module, name: str) -> Packed | None:
    """The weight itself, or the copy of it that was last used."""
    if type(weight := getattr(owner, name)) is PackedWeight:
        return weight.packed
    return copy.packed if chosen_format(owner) and (copy := memory_of(owner).get(name)) else None


def _held(model: nn.Module) -> dict[int, Packed]:
    """By the weights' ids."""
    places = [(module, name) for module in model.modules() for name in weight_names(module)]
    return {id(getattr(*place)): packed for place in places if (packed := held_packed(*place))}


def bytes_read(model: nn.Module, without: Container[nn.Module] = ()) -> int:
    """By the products of one token."""
    modules = (x for x in model.modules() if x not in without and not isinstance(x, nn.Embedding))
    places = [(module, name, held_packed(module, name)) for module in modules for name in weight_names(module)]
    return sum(
        int(share_read(x) * (packed.memory if packed else getattr(x, name)).nbytes) for x, name, packed in places
    )


def formats_in(module: Any) -> list[str]:
    chosen = {form.name for form in map(chosen_format, module.modules()) if form}
    return sorted(chosen | {x.packed.form.name for x in module.parameters() if type(x) is PackedWeight})


def bytes_by_format(model: Any) -> dict[str, int]:
    sizes = Counter[str]()
    for packed in set(_held(model).values()):
        sizes[packed.form.name] += packed.memory.nbytes
    for x in model.parameters():
        if type(x) is not PackedWeight and not nn.parameter.is_lazy(x):
            sizes[str(x.dtype).removeprefix("torch.")] += x.numel() * x.element_size()
    return dict(sizes)


def large_floats(model: nn.Module) -> Iterator[tuple[str, str]]:
    """In a quantised model: the name of each large weight that is not packed, and why."""
    if not formats_in(model):
        return
    held, total = _held(model), sum(x.numel() for x in model.parameters())
    wanted = {id(x.weight): x for x in choices(model, INT8) if chosen_format(x.owner)}
    for path, x in model.named_parameters():
        if id(x) in held or x.ndim < 2 or x.numel() < _LARGE_SHARE * total:
            continue
        if id(x) not in wanted:
            yield path, "it is no weight of a plain linear layer, a table of tokens or experts; or it was added later"
        elif not is_packable(x) or not copy_of(wanted[id(x)].owner, wanted[id(x)].name):
            yield path, "it is not plain memory of its own: it may be shared with another process, or with NumPy"
