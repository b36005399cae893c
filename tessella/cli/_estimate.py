"""Estimate a language model's speed and memory on some cards, from its config.json alone."""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any

from tessella.frontends.hub._checkpoint import Checkpoint
from tessella.llm.architectures._built_in import built_in_or_read
from tessella.llm.port._deployment import gibibytes
from tessella.llm.pricing._estimate import estimate_shapes
from tessella.profiling._table import format_cell, format_table

DEVICE_HELP = "a card, p150x4 for four, or t3k (default: $TESSELLA_DEVICE or p150)"
FORMATS_HELP = "a dtype or vendor, then any exceptions, as in vendor,ff1_3=bfloat8_b"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Llama 3 size such as llama-3.1-8b, a hub name, a folder or a config.json")
    add("--device", help="cards, as in n150,p150x4,t3k (default: $TESSELLA_DEVICE or p150)")
    add("--batch", type=int, default=32, metavar="N", help="users (default: 32)")
    add("--context", type=int, default=128, metavar="N", help="tokens of each (default: 128)")
    add("--formats", help=f"{FORMATS_HELP} (default: vendor, or on an IPU float16)")
    add("--dram-readers", type=int, default=1, metavar="N", help="for each bank (default: 1)")
    add("--sampling", choices=("host", "device"), help="default: host, or device from three chips")


def run(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    shapes = built_in_or_read(Checkpoint(arguments.model))
    estimates = (
        estimate_shapes(
            shapes,
            device,
            batch=arguments.batch,
            context=arguments.context,
            formats=arguments.formats,
            dram_readers=arguments.dram_readers,
            device_sampling=arguments.sampling and arguments.sampling == "device",
        )
        for device in ([None] if arguments.device is None else arguments.device.split(","))
    )
    return [{"version": 1, **dataclasses.asdict(each)} for each in estimates]


def describe(results: list[dict[str, Any]], arguments: argparse.Namespace) -> str:
    header = ["device", "chips", "tokens/s/user", "device ms", "host ms", "first token ms"]
    header += ["GiB a chip", "of", "fits", "sampling"]
    rows = [
        (
            *(each["device"], each["chips"]),
            *(
                f"{each[key]:,.1f}" if each["fits"] else "-"
                for key in ("tokens_per_second_per_user", "device_ms", "host_ms", "ttft_ms")
            ),
            *map(gibibytes, (sum(each["memory_bytes"].values()), each["capacity_bytes"])),
            "yes" if each["fits"] else "no",
            "device" if each["device_sampling"] else "host",
        )
        for each in results
    ]
    subject = (
        f"{format_cell(arguments.model)}, batch {arguments.batch}, context {arguments.context}"
    )
    lines = [f"{subject}; times are simulated", format_table(header, rows, align="lrrrrrrrll")]
    lines += [format_cell(each["reason"]) for each in results if each["reason"]]
    lines += [
        f"{each['device']} gives {planned:,.1f} tokens/s/user with the planned DRAM readers"
        for each in results
        if (planned := each["tokens_per_second_with_planned_readers"])
        != each["tokens_per_second_per_user"]
    ]
    lines += [f"formats: {each}" for each in dict.fromkeys(each["formats"] for each in results)]
    assumed = dict.fromkeys(text for each in results for text in each["assumptions"])
    lines += [f"assumed: {text}" for text in assumed]
    if steps := {each["device"]: each["decode_cycles"] for each in results if each["fits"]}:
        lines += ["", cycles_table("cycles of a decode step", steps)]
    return "\n".join(lines)


def cycles_table(title: str, columns: Mapping[str, Mapping[str, int]]) -> str:
    parts = dict.fromkeys(part for column in columns.values() for part in column)
    rows = [(part, *(column.get(part, "-") for column in columns.values())) for part in parts]
    return format_table((title, *columns), rows, align="l" + "r" * len(columns))
