"""Writes the fixtures in data/, with whichever Tessella is importable. See data/README.md.

python tests/released/freeze.py programs COMMIT  what that commit exports, and stores
python tests/released/freeze.py counts           cycles of programs, models and silicon rows
"""

import json
import sys

import jax
import numpy as np

import tessella as ts

import released_calls as calls

DATA = calls.DATA


def write(name, entries):
    """An entry a line, so that a diff names what changed."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (DATA / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def freeze_programs(commit):
    for fn in calls.PROGRAMS[commit]:
        exported = jax.export.export(jax.jit(fn))(calls.X)
        (DATA / f"{commit}_{fn.__name__}.exported").write_bytes(exported.serialize())
    report = ts.profile(fn)(calls.X)
    (DATA / f"{commit}_report.json").write_text(report.to_json().replace(str(DATA.parent), ""))
    if commit in calls.RELEASES:
        freeze_release(commit)


def freeze_release(commit):
    results = {fn.__name__: jax.tree.leaves(jax.jit(fn)(calls.X)) for fn in calls.PROGRAMS[commit]}
    arrays = {f"{name} {i}": a for name, each in results.items() for i, a in enumerate(each)}
    np.savez_compressed(DATA / f"{commit}_results.npz", **arrays)
    write(f"{commit}_names.json", calls.public_names())
    config = ts.precision.fp16_with_fp8_mixed()
    state = jax.tree.map(lambda a: a + 1.5, ts.precision.init_scaling(config))
    (DATA / f"{commit}_scaling.json").write_text(ts.precision.state_to_json(state))
    (DATA / f"{commit}_policy.json").write_text(calls.POLICY.to_json())


def freeze_counts():
    import silicon

    counts = {fn.__name__: calls.summary(ts.profile(jax.jit(fn))(calls.X)) for fn in calls.ALL}
    for commit, fn in ((commit, fn) for commit, fns in calls.PROGRAMS.items() for fn in fns):
        exported, x = calls.load(commit, fn)
        if (own := calls.summary(ts.profile(exported.call)(x))) != counts[fn.__name__]:
            counts[f"{fn.__name__} from {commit}"] = own
    write("counts.json", counts | {name: count() for name, count in calls.MODELS.items()})
    rows = silicon.read_rows(silicon.OPS)
    write("silicon.json", {row["id"]: silicon.predict(row) for row in rows})


if __name__ == "__main__":
    sys.path.append(str(DATA.parents[2] / "benchmarks"))
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_include_full_tracebacks_in_locations", False)
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")  # no one's own paths
    {"programs": freeze_programs, "counts": freeze_counts}[sys.argv[1]](*sys.argv[2:])
