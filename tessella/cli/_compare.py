"""Say what each format costs a language model in accuracy on your text, and gains in speed."""

import argparse
from typing import Any

import tessella as ts
from tessella._files import read_text
from tessella.chips._systems import system_of
from tessella.cli._estimate import DEVICE_HELP, FORMATS_HELP
from tessella.errors import _ArgumentError
from tessella.frontends._extras import extra
from tessella.frontends.hub._checkpoint import Checkpoint
from tessella.llm._checkpoints import read_model
from tessella.llm._configs import check_positive
from tessella.llm._formats import Formats
from tessella.llm._model import checked_tokens
from tessella.llm._predictions import Predictions, predictions
from tessella.llm._tokenizer import Tokenizer
from tessella.llm.architectures._built_in import built_in_or_read
from tessella.llm.architectures._reading import read_architecture
from tessella.llm.port._deployment import Deployment
from tessella.llm.pricing._estimate import estimate_shapes
from tessella.llm.serving._programs import StepArithmetic
from tessella.profiling._table import format_cell, format_table

_USUAL = {"tensix": ["bfloat16", "bfloat8_b", "vendor", "bfloat4_b"], "ipu": ["float16"]}
_LONGEST_TOKEN = 64
"""In characters, on average. No more of a file is read."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face name, or a folder")
    add("--text", required=True, metavar="FILE", help="a file of your own, in UTF-8")
    add("--formats", nargs="+", action="extend", help=f"several, each {FORMATS_HELP}")
    add("--device", help=DEVICE_HELP)
    add("--max-tokens", type=int, default=512, metavar="N", help="of the text (default: 512)")
    add(
        "--values", choices=("xla", "chip"), default="chip", help="whose arithmetic (default: chip)"
    )
    add("--batch", type=int, default=32, metavar="N", help="users, for the rate (default: 32)")
    add("--context", type=int, metavar="N", help="tokens of each, for the rate (default: 128)")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    check_positive("--max-tokens", arguments.max_tokens)
    checkpoint = Checkpoint(arguments.model)
    shapes, system = read_architecture(checkpoint), system_of(arguments.device)
    most = min(arguments.max_tokens, shapes.max_positions)
    text, names = _read(arguments.text, most), arguments.formats or _USUAL[system.chip.family]
    context = min(128, shapes.max_positions) if arguments.context is None else arguments.context
    options = {"batch": arguments.batch, "context": context}
    estimated = built_in_or_read(checkpoint)
    estimates = [estimate_shapes(estimated, arguments.device, formats=n, **options) for n in names]
    ids = Tokenizer(checkpoint).encode(text)[:most]
    if len(ids) < 2:
        raise _ArgumentError(f"{len(ids)} tokens of {arguments.text} predict nothing; give more")
    checked_tokens(ids, shapes.vocabulary, most)
    bar = extra("tqdm").tqdm(
        total=(len(names) + 1) * (len(ids) - 1), unit="token", leave=False, disable=None
    )

    def predicted(name: str, values: str, ops: Any) -> Predictions:
        deployment = Deployment(shapes, Formats.parse(name, shapes), system, "")
        arithmetic = StepArithmetic.of(deployment, values, ops, None)
        return predictions(read_model(checkpoint, name), arithmetic, ids, bar.update)

    with bar:
        reference = predicted("float32", "xla", ts.reference)
        runs = [predicted(name, arguments.values, ts) for name in names]
    return {
        "version": 1,
        "device": system.name,
        "values": arguments.values,
        "tokens": len(ids),
        **options,
        "float32_perplexity": reference.perplexity,
        "formats": [
            {
                "name": name,
                "formats": estimate.formats,
                "top1": own.agreement(reference, 1),
                "top5": own.agreement(reference, 5),
                "perplexity": own.perplexity,
                "tokens_per_second_per_user": estimate.tokens_per_second_per_user,
                "fits": estimate.fits,
                "reason": estimate.reason,
            }
            for name, own, estimate in zip(names, runs, estimates, strict=True)
        ],
    }


def _read(path: str, tokens: int) -> str:
    try:
        return read_text(path, tokens * _LONGEST_TOKEN)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise _ArgumentError(f"cannot read {path!r:.80} ({why}); name a UTF-8 text file") from None


def describe(result: dict[str, Any], arguments: argparse.Namespace) -> str:
    def figure(value: float | None, spec: str) -> str:
        return "-" if value is None else format(value, spec)

    rows = [("float32 reference", "-", "-", figure(result["float32_perplexity"], ",.2f"), "-")]
    rows += [
        (
            *(each["name"], f"{each['top1']:.1%}", f"{each['top5']:.1%}"),
            figure(each["perplexity"], ",.2f"),
            figure(each["tokens_per_second_per_user"], ",.1f"),
        )
        for each in result["formats"]
    ]
    whose = "one chip's" if result["values"] == "chip" else "XLA's"
    return "\n".join(
        [
            f"{format_cell(arguments.model)} on {result['device']}: {whose} values on the first "
            f"{result['tokens']} tokens; simulated rates at batch {result['batch']}, context "
            f"{result['context']}",
            format_table(
                ("formats", "top-1", "top-5", "perplexity", "tokens/s/user"), rows, align="lrrrr"
            ),
            *(format_cell(f"{x['name']}: {x['reason']}") for x in result["formats"] if x["reason"]),
        ]
    )
