"""Reads --model and --draft, on the machine where the launch runs."""

import os
from pathlib import Path

from patchkit.errors import BadInput


def locate_model(flag: str, model: str | None) -> str | None:
    """A folder made absolute, or a name left for the hub."""
    if model is None:
        return None
    path = Path(os.path.expanduser(model))  # Unlike Path's, it leaves an unknown ~user alone.
    if (path / "config.json").is_file() or (path.is_file() and path.suffix == ".gguf"):
        return str(path.absolute())
    if path.exists() or model.startswith(("/", ".", "~", "-")) or model.count("/") > 1:
        raise BadInput(
            f"{flag}: there is no config.json in {model}",
            "give a model's folder, or its name on the hub.",
        )
    return model
