"""A request's `stop`, which Transformers' server ignores under continuous batching. The answer ends just before it."""

import asyncio
from collections.abc import Callable
from typing import Any

from heedful._frameworks.transformers import wrap_server


def _stops_in(settings: dict[str, Any]) -> list[str]:
    stops = settings.get("stop_strings") or []
    if not (isinstance(stops, str) or (isinstance(stops, list) and all(isinstance(stop, str) for stop in stops))):
        raise ValueError(f"stop must be a string or a list of strings, got {stops!r}")
    return [stops] if isinstance(stops, str) else list(filter(None, stops))


class _Cutter:
    """It stands between a request's tokens and its queue, and holds back any text that may begin a stop string."""

    def __init__(self, stops: list[str], queue: asyncio.Queue[Any], streamer: Any) -> None:
        self._stops, self._put, self._decode, self._cancel = (
            stops,
            queue.put_nowait,
            streamer.put_token,
            streamer.cancel,
        )
        self._held, self._has_ended = "", False
        queue.put_nowait, streamer.put_token, streamer.tokens = self._take_piece, self._take_token, []  # type: ignore[method-assign, assignment]
        self._tokens: list[int] = streamer.tokens

    def _take_token(self, token: int) -> None:
        if not self._has_ended:
            self._tokens.append(token)
            self._decode(token)

    def _release(self, end: int) -> None:
        if end:
            self._put(self._held[:end])
        self._held = self._held[end:]

    def _take_piece(self, piece: Any) -> None:
        if self._has_ended:
            return
        if type(piece) is not str:  # reasoning, a tool call, an error or the end
            self._release(len(self._held))
            return self._put(piece)
        text = self._held = self._held + piece
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self._release(min(found))
            self._put(None)
            self._has_ended = True
            return self._cancel()
        self._release(next(x for x in range(len(text) + 1) if any(stop.startswith(text[x:]) for stop in self._stops)))


def _streaming(stock: Callable[..., Any], engine: Any, inputs: Any, settings: Any, *rest: Any, **options: Any) -> Any:
    stops = _stops_in(settings)
    queue, streamer = stock(engine, inputs, settings, *rest, **options)
    if stops:
        _Cutter(stops, queue, streamer)
    return queue, streamer


def _tokens_of(text: str, generated: list[int], tokenizer: Any) -> list[int]:
    """The server parses these for tool calls. The stop string may begin inside a token."""
    while not text.startswith(start := tokenizer.decode(generated, skip_special_tokens=True)):
        generated = generated[:-1]
    return generated + tokenizer.encode(text.removeprefix(start), add_special_tokens=False)


async def _whole(stock: Callable[..., Any], engine: Any, inputs: Any, settings: Any) -> Any:
    if not _stops_in(settings):
        return await stock(engine, inputs, settings)
    (queue, streamer), text = engine.generate_streaming(inputs, settings), ""
    try:
        while isinstance(piece := await queue.get(), str):
            text += piece
    finally:
        streamer.cancel()
    if piece is not None:
        raise RuntimeError(piece.msg)
    prompt, tokenizer = inputs["input_ids"], getattr(engine.processor, "tokenizer", engine.processor)
    length = len(prompt) if isinstance(prompt, list) else prompt.shape[-1]
    return text, length, _tokens_of(text, streamer.tokens, tokenizer)


def obey_stop_strings() -> None:
    wrap_server(generate_streaming=_streaming, generate_non_streaming=_whole)
