"""Runs notebooks and stores their outputs: python notebooks/refresh.py NOTEBOOK..."""

import os
import re
import sys

import nbclient
import nbformat

# A cell runs as a file with a random name, which reports give as a source line.
CELL_FILE = re.compile(r"(?:/\S+/)?\b\d{6,}\.py(?=:\d)")

for path in sys.argv[1:]:
    notebook = nbformat.read(path, 4)
    nbclient.execute(
        notebook, os.path.dirname(path), timeout=900, record_timing=False, coalesce_streams=True
    )
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # progress bars, and warnings with this computer's paths
            cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
    text = CELL_FILE.sub(
        lambda name: "cell".rjust(0 if "/" in name[0] else len(name[0])), nbformat.writes(notebook)
    )
    nbformat.write(nbformat.reads(text, 4), path)
