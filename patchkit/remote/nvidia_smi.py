"""Ask nvidia-smi about the GPUs. Asking torch would itself take memory on every card."""

import re
import shutil
import subprocess
from typing import NamedTuple

from patchkit.remote import processes

_TIMEOUT = 120  # Without persistence mode, each call first initialises every card.


class QueryResult(NamedTuple):
    rows: list[dict[str, str]]
    error: str | None  # All that it said besides the rows.


def query(*fields: str, card: str | None = None) -> QueryResult:
    """A row for each working card, or for the one that `card` names in any form of `--id`.

    `fields` start with "index" and include "name". Without nvidia-smi there are no rows.
    """
    options = [f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    output, failure = _run(*options, *([f"--id={card}"] if card else []))
    rows, complaints = [], []
    for line in filter(None, map(str.strip, output.splitlines())):
        cells, name = line.split(", "), fields.index("name")
        spare = len(cells) - len(fields)
        # A failed card shows as a sentence among the rows, even with exit status 0.
        if spare < 0 or not cells[0].isdigit() or re.search("ERR!|Error|reset|lost", line):
            complaints.append(line)
            continue
        cells[name : name + spare + 1] = [", ".join(cells[name : name + spare + 1])]
        rows.append(dict(zip(fields, cells, strict=True)))
    return QueryResult(rows, "\n".join([*complaints, failure]).strip() or None)


def mig_instances() -> dict[str, tuple[str, str]]:
    """By UUID, each MIG instance's "GPU:INSTANCE" numbers and its name."""
    found, index, name = {}, "", ""
    for line in _run("--list-gpus")[0].splitlines():
        if card := re.match(r"GPU (\d+): (.*) \(UUID", line):
            index, name = card.groups()
        elif part := re.match(r"\s+(MIG \S+)\s+Device\s+(\d+): \(UUID: (\S+)\)", line):
            found[part[3]] = (f"{index}:{part[2]}", f"{name} {part[1]}")
    return found


def _run(*options: str) -> tuple[str, str]:
    """Its output, and what else shows that it failed."""
    if not shutil.which("nvidia-smi"):
        return "", ""
    try:
        done = processes.run(["nvidia-smi", *options], timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        return "", f"no answer in {_TIMEOUT} s"
    if not done.returncode:
        return done.stdout, ""
    return done.stdout, done.stderr or ("" if done.stdout else f"exit status {done.returncode}")
