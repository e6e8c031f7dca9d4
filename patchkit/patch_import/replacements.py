"""A folder of whole files that replace the package's, as a Dockerfile's `COPY` overlays them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from patchkit.diffs.model import AlreadyApplied, Part
from patchkit.errors import BadInput
from patchkit.files import Changes, File, Files, check_folders, shown
from patchkit.packages import SGLANG
from patchkit.patch_import.locating import locate

_ALIKE = 0.5  # The share of a file's lines that its replacement must keep to be recognised.


def replace_files(files: Mapping[str, File], tree: Files) -> tuple[Changes, list[str]]:
    """What `files` change in `tree`, and the names of those that are no part of the package."""
    places = _places(files, tree)
    changes: Changes = {}
    for name, path in places.items():
        if path in changes:
            raise BadInput(
                f"two files would replace {shown(path)}; one is {name}", "remove one of them."
            )
        changes[path] = _with_mode_and_endings(files[name], tree.get(path))
    changes = {path: file for path, file in changes.items() if file != tree.get(path)}
    if places and not changes:
        raise AlreadyApplied("the snapshot has exactly these files already")
    check_folders(changes, tree)
    return changes, [name for name in files if name not in places]


def _places(files: Mapping[str, File], tree: Files) -> dict[str, str]:
    """Each file's path in the package, from its folders or, for a loose file, its content."""
    nested = [name for name in files if "/" in name]
    inside, _ = locate([Part(None, name, line) for line, name in enumerate(nested)], tree)
    places = {nested[part.line]: part.name for part in inside}
    namesakes = defaultdict(list)
    for path in tree.paths():
        namesakes[path.rpartition("/")[2]].append(path)
    has_layout = bool(places)
    for name, file in files.items():
        if name in places:
            continue
        paths = [p for p in namesakes[name.rpartition("/")[2]] if f"/{p}".endswith(f"/{name}")]
        alike = [path for path in paths if _is_alike(file, tree.get(path))]
        if len(alike) == 1:
            places[name] = alike[0]
        elif alike or (name.endswith(".py") and not has_layout and ("/" not in name or paths)):
            options = (
                f": it may replace {' or '.join(map(shown, (alike or paths)[:5]))}" if paths else ""
            )
            raise BadInput(
                f"it is not clear where {name} belongs in the package{options}",
                f"give it its full path in the folder, such as {SGLANG.name}/srt/server_args.py.",
            )
    return places


def _is_alike(new: File, old: File | None) -> bool:
    lines = set(map(bytes.strip, old.data.splitlines())) - {b""} if old else set()
    return len(lines & set(map(bytes.strip, new.data.splitlines()))) >= _ALIKE * len(lines) > 0


def _with_mode_and_endings(new: File, old: File | None) -> File:
    """Give a replacement the original's mode and LF endings, which a trip through Windows loses."""
    if old is None:
        return new
    is_plain = b"\r" not in old.data and b"\0" not in old.data + new.data
    return File(new.data.replace(b"\r\n", b"\n") if is_plain else new.data, old.executable)
