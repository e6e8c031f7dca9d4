"""A prompts file: a prompt on each line, or JSON Lines for prompts that span lines."""

import json
from pathlib import Path

from patchkit.errors import BadInput
from patchkit.tomlfile import read_text

MAX_BYTES = 8 << 20
_SHAPE = 'each line of a .jsonl file is a string, or an object with a "prompt" or a "text".'


def read_prompts(file: Path) -> list[str]:
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    lines = read_text(file, MAX_BYTES).split("\n")
    structured = file.suffix.lower() in (".jsonl", ".ndjson", ".json")
    prompts = [
        _from_json(line, f"{file}:{number}") if structured else line
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not prompts:
        raise BadInput(f"{file} holds no prompt", "write one on each line.")
    return prompts


def _from_json(line: str, place: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{place} is not JSON", _SHAPE) from error
    if isinstance(value, dict):
        value = value.get("prompt", value.get("text"))
    if not isinstance(value, str) or not value.strip():
        raise BadInput(f"{place} holds no prompt", _SHAPE)
    return value
