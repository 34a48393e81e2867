"""A linearized layer's part of `generate`'s cache. Its size is fixed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from heedful._frameworks.torch.private import tree_map
from heedful._models.running.slots import settle


class RecurrentLayer(CacheLayerMixin):  # type: ignore[misc]
    """`update` only counts: the attention itself advances `past`.

    One mask serves all the layers of a kind, exact ones too. So it asks for that of the layer that it has replaced.
    """

    is_sliding, sliding_window = False, 0

    def __init__(self, sliding_window: int = 0) -> None:
        super().__init__()
        self.past: Any = None
        self.seen, self.is_sliding, self.sliding_window = 0, sliding_window > 0, sliding_window

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.is_initialized = True

    def advance(self, tokens: int) -> None:
        self.seen += tokens

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.advance(key_states.shape[-2])
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        seen = self.get_seq_length()
        first = max(seen - self.sliding_window + 1, 0) if self.is_sliding else 0
        return seen - first + query_length, first

    def get_seq_length(self) -> int:
        settle(self)
        return self.seen

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.past, self.seen = None, 0

    def _map(self, function: Callable[[Tensor], Tensor]) -> None:
        settle(self)
        self.past = self.past and tree_map(function, self.past)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map(lambda x: x[beam_idx.to(x.device)])

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda x: x.repeat_interleave(repeats, 0))

    def crop(self, max_length: int) -> None:
        raise ValueError("a linearized model's cache cannot take tokens back; generate without an assistant")


def layer_in(cache: Any, index: int) -> RecurrentLayer:
    """It takes the place of an empty dynamic layer."""
    cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
    if (layers := getattr(cache, "layers", None)) is None:
        raise ValueError(f"a linearized model has no pages, so it cannot use a {type(cache).__name__}; call generate")
    layers.extend(DynamicLayer() for _ in range(len(layers), index + 1))
    if type(layers[index]) in (DynamicLayer, DynamicSlidingWindowLayer) and layers[index].get_seq_length() == 0:
        layers[index] = RecurrentLayer(getattr(layers[index], "sliding_window", 0))
    if not isinstance(layers[index], RecurrentLayer):
        raise ValueError(f"a linearized model needs its own cache or an empty dynamic one, got a {layers[index]}")
    settle(layers[index])
    return layers[index]
