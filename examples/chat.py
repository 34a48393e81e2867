"""Stream an answer from a small chat model, and print how fast it came. `generate` is Transformers' own."""

import argparse
import time

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import heedful


class TimingStreamer(TextStreamer):
    """It notes when each new token arrives."""

    def __init__(self, tokenizer: AutoTokenizer) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.arrivals: list[float] = []

    def put(self, value: object) -> None:
        if not self.next_tokens_are_prompt:
            self.arrivals.append(time.perf_counter())
        super().put(value)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--int8", action="store_true", help="quantise the weights")
    how.add_argument("--stock", action="store_true", help="leave heedful out, to compare")
    options = parser.parse_args()

    tokenizer, model = AutoTokenizer.from_pretrained(options.model), AutoModelForCausalLM.from_pretrained(options.model)
    if not options.stock:
        heedful.accelerate(model, quantize="int8" if options.int8 else None)
    chat = [{"role": "user", "content": options.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model.generate(**prompt, max_new_tokens=2)  # the first call compiles the kernels, or loads them

    streamer, start = TimingStreamer(tokenizer), time.perf_counter()
    model.generate(**prompt, max_new_tokens=options.tokens, streamer=streamer)
    first, *rest = streamer.arrivals
    speed = f", then {len(rest) / (rest[-1] - first):.0f} tokens a second" if rest else ""
    print(f"\nThe first token took {first - start:.2f} s{speed}.")
