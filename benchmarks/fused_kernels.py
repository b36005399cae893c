"""The simulated times of the generated norms, beside the library design's and ttnn's.

    python benchmarks/fused_kernels.py

It prints the table in docs/fused-kernels.md. The tests hold that table, and the targets.
"""

import jax

import tessella as ts

DESIGNS = ({}, {"sfpu_broadcast": True}, {"strategy": "ttnn", "gamma_layout": "row_major"})
CASES = {
    "p100, bfloat16 8x512x768, a residual": ("p100", "bfloat16", (8, 512, 768), False, False),
    "the same, writing h too": ("p100", "bfloat16", (8, 512, 768), False, True),
    "n150, bfloat16 8x384x1024, a residual": ("n150", "bfloat16", (8, 384, 1024), False, False),
    "p150, bfloat16 1x4096, a residual": ("p150", "bfloat16", (1, 4096), False, False),
    "p150, float32 352x256, a gate, writing h": ("p150", "float32", (352, 256), True, True),
}


def microseconds(device, dtype, shape, has_gate, write_h, **options):
    x, row = (jax.ShapeDtypeStruct(each, dtype) for each in (shape, shape[-1:]))
    options |= {"gate": row if has_gate else None, "write_h": write_h}
    try:
        report = ts.profile(ts.residual_layer_norm, device)(x, x, row, row, **options)
    except ts.UnsupportedError:
        return ""
    return f"{report.seconds * 1e6:.1f}"


def table():
    rows = (
        [name, *(microseconds(*case, **each) for each in DESIGNS)] for name, case in CASES.items()
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
