"""Continue a prompt with a language model, and say how long a card would take."""

import argparse
import dataclasses
from typing import Any

from tessella import llm
from tessella._integers import ceil_div
from tessella.chips._systems import system_of
from tessella.cli._estimate import DEVICE_HELP, FORMATS_HELP, cycles_table
from tessella.frontends.hub._checkpoint import Checkpoint
from tessella.llm._configs import check_positive
from tessella.llm._formats import Formats
from tessella.llm._generation import read_generation
from tessella.llm._prefill_plan import CHUNK_UNIT, chunk_length
from tessella.llm._tokenizer import Tokenizer
from tessella.llm._weights import read_weights
from tessella.llm.architectures._reading import read_architecture
from tessella.llm.port._deployment import Deployment
from tessella.llm.pricing._estimate import BLOCK_SIZE
from tessella.llm.serving._generator import check_finite, check_length
from tessella.llm.serving._sampling import is_greedy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face name, or a folder")
    add("--prompt", required=True, metavar="TEXT")
    add("--chat", action="store_true", help="put the prompt in the model's chat template")
    add("--device", help=DEVICE_HELP)
    add("--max-tokens", type=int, default=32, metavar="N", help="new ones (default: 32)")
    add("--formats", default="float32", help=f"{FORMATS_HELP} (default: float32)")
    add("--values", choices=("xla", "chip"), default="xla", help="whose arithmetic (default: xla)")
    add("--temperature", type=float, metavar="T", help="default: 0, or 1 with --top-k or --top-p")
    add("--top-k", type=int, default=0, metavar="K", help="default: all tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="default: 1")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    check_positive("--max-tokens", arguments.max_tokens)
    sampling, system = _sampling(arguments), system_of(arguments.device)
    checkpoint = Checkpoint(arguments.model)
    formats = Formats.parse(arguments.formats, shapes := read_architecture(checkpoint))
    deployment = Deployment(shapes, formats, system, shapes.name)
    deployment.check_fit(deployment.memory(0, 0, 0))  # before anything large is downloaded
    tokenizer = Tokenizer(checkpoint)
    chat = [{"role": "user", "content": arguments.prompt}]
    prompt = tokenizer.encode_chat(chat) if arguments.chat else tokenizer.encode(arguments.prompt)
    check_length(len(prompt), arguments.max_tokens, shapes.max_positions)
    generation = read_generation(checkpoint, shapes)
    generation.check(len(prompt) + arguments.max_tokens - 1, is_greedy=is_greedy(sampling))
    if arguments.chat:
        stops = generation.stop_tokens + tokenizer._stop_tokens
        generation = dataclasses.replace(generation, stop_tokens=stops)
    model = llm.Model(read_weights(checkpoint, shapes, formats), shapes, formats, generation)
    executor = _executor(arguments, model, len(prompt), sampling)
    generator = llm.Generator(executor, progress=not arguments.json)
    request = generator.submit(prompt, arguments.max_tokens, sampling)

    is_running, shown = generator.step(), ""
    prefill, first_seconds = executor.cycles.copy(), executor.seconds
    while True:
        check_finite(request)
        text = _new_text(tokenizer, request)
        ready = text.rstrip("\N{REPLACEMENT CHARACTER}") if is_running else text  # half a character
        if not arguments.json:
            print(ready[len(shown) :], end="" if is_running else "\n\n", flush=True)
        if not is_running:
            break
        is_running, shown = generator.step(), max(shown, ready, key=len)
    decode, steps = executor.cycles - prefill, len(request.tokens) - 1
    if not steps:
        call = executor._decode_call(executor._decode_key([sampling]), len(prompt))
        decode, steps = call.cycles(), 1
    return {
        "version": 1,
        "device": system.name,
        "formats": str(formats),
        "values": arguments.values,
        "prompt_tokens": prompt,
        "tokens": request.tokens,
        "text": text,
        "finish_reason": request.finish_reason,
        "ttft_ms": first_seconds * 1e3,
        "tokens_per_second_per_user": steps * system.chip.clock_hz / decode.total(),
        "prefill_cycles": dict(prefill.most_common()),
        "decode_cycles": {part: cycles // steps for part, cycles in decode.most_common()},
    }


def _sampling(arguments: argparse.Namespace) -> llm.Sampling:
    chosen = llm.Sampling(top_k=arguments.top_k, top_p=arguments.top_p, seed=arguments.seed)
    implied = float(chosen.top_k > 0 or chosen.top_p < 1)
    given = arguments.temperature
    return dataclasses.replace(chosen, temperature=implied if given is None else given)


def _executor(
    arguments: argparse.Namespace, model: llm.Model, prompt: int, sampling: llm.Sampling
) -> llm.Executor:
    """For this one request, so that warm-up compiles nothing else."""
    longest = prompt + arguments.max_tokens - 1
    config = llm.Llama3ExecutorConfig(
        llm.TraceConfig(),
        llm.WarmupConfig((chunk_length(prompt, CHUNK_UNIT),), (1,), sampling.temperature > 0),
        llm.PagedKVCacheConfig(BLOCK_SIZE, ceil_div(longest, BLOCK_SIZE), model._formats.kv_cache),
        device_sampling_enabled=True,
    )
    options = {"max_batch_size": 1, "max_sequence_length": longest, "values": arguments.values}
    return llm.Executor(model, config, arguments.device, **options)


def _new_text(tokenizer: Tokenizer, request: llm.Request) -> str:
    """Decoded after the prompt, since some tokenizers drop the space that starts a text."""
    new = request.tokens[:-1] if request.finish_reason == "stop" else request.tokens
    before, whole = tokenizer.decode(request.prompt), tokenizer.decode(request.prompt + new)
    return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(new)


def describe(result: dict[str, Any], arguments: argparse.Namespace) -> str:
    steps = {"first token": result["prefill_cycles"], "each later one": result["decode_cycles"]}
    return (
        f"simulated on {result['device']}, in {result['formats']}: first token in "
        f"{result['ttft_ms']:,.1f} ms, then {result['tokens_per_second_per_user']:,.1f} tokens/s\n"
        + cycles_table("cycles", steps)
    )
