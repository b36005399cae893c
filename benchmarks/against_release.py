"""Starting up and tuning DistilBERT, as ratios to the release at commit 3f9763c.

    python benchmarks/against_release.py

It needs a clone with its history, and downloads DistilBERT. Each timing is a new process, and the
two trees take turns. Exits 1 if a target is missed.
"""

import functools
import pathlib
import subprocess
import sys
import tempfile
import time

from timing import ratios

ROOT, RELEASE = pathlib.Path(__file__).parent.parent, "3f9763c"
STARTS = {
    "import tessella": "import tessella",
    "tessella devices": "import sys, tessella.cli; sys.argv[1:] = ['devices']; tessella.cli.main()",
}
TUNING = """
import sys, time
sys.path.append(sys.argv[1])
import pretrained, tessella as ts

sample = pretrained.weights_of(pretrained.DISTILBERT), pretrained.tokens(32)
start = time.perf_counter()
tuned = ts.tune(pretrained.distilbert, "n150", 0.998, progress=False)(*sample)
seconds = time.perf_counter() - start
plain = ts.Policy(weights="bfloat16", activations="bfloat16", math_fidelity="HiFi4")
report = ts.profile(ts.offload(pretrained.distilbert, "n150", policy=plain, optimize=True))(*sample)
print(seconds, tuned.report.cycles, report.cycles, tuned.comparison.pcc)
"""
"""Both trees tune the release's own model, which is plain JAX."""


def output(code, tree, *words):
    """Python looks for `tessella` in its working folder first."""
    command = [sys.executable, "-c", code, *words]
    return subprocess.run(command, cwd=tree, stdout=subprocess.PIPE, text=True, check=True).stdout


def process_seconds(code, tree):
    start = time.perf_counter()
    output(code, tree)
    return time.perf_counter() - start


def figures(release):
    """Each with its target."""
    for name, code in STARTS.items():
        clock = functools.partial(process_seconds, code)
        for tree in (ROOT, release):  # which writes its bytecode
            clock(tree)
        yield name, ratios(ROOT, [release], 31, clock)[0], 1
    seconds = []
    for name, tree in (("now", ROOT), ("the release", release)):
        taken, cycles, plain, pcc = map(float, output(TUNING, tree, release / "notebooks").split())
        share = f"{cycles / plain:.2f} of bfloat16's at HiFi4"
        print(f"{name}: {taken:.1f} s for {cycles:,.0f} cycles, {share}, with PCC {pcc:.5f}")
        seconds.append(taken)
    yield "tuning DistilBERT", seconds[0] / seconds[1], 0.5


def main():
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        for name, ratio, target in figures(pathlib.Path(folder)):
            print(f"{name}: {ratio:.2f} (target: at most {target})", flush=True)
            missed |= ratio > target
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
