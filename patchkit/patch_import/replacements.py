"""A folder of whole files that replace the package's, as a Dockerfile's `COPY` overlays them."""

from collections import defaultdict
from collections.abc import Mapping

from patchkit.diffs.model import AlreadyApplied, Part
from patchkit.errors import BadInput, DoesNotFit
from patchkit.files import Changes, File, Files, Overlay, check_folders, shown
from patchkit.git import scratch_repository
from patchkit.packages import SGLANG
from patchkit.patch_import.locating import locate

_ALIKE = 0.5  # The share of a file's lines that its replacement must keep to be recognised.


def replace_files(
    files: Mapping[str, File], tree: Overlay, notes: list[str]
) -> tuple[Changes, list[str]]:
    """What `files` change in `tree`, and the names of those that are no part of the package.

    What earlier steps changed in a file stays, and `notes` gets a line that says so.
    """
    places = _places(files, tree)
    changes: Changes = {}
    for name, path in places.items():
        if path in changes:
            raise BadInput(
                f"two files would replace {shown(path)}; one is {name}", "remove one of them."
            )
        changes[path] = file = _with_mode_and_endings(files[name], tree.get(path))
        if path in tree.changes and file != tree.get(path):
            changes[path] = _merged(path, file, tree)
            if changes[path] != file:
                notes.append(f"{shown(path)} lacks the changes of earlier steps, which are kept")
    changes = {path: file for path, file in changes.items() if file != tree.get(path)}
    if places and not changes:
        raise AlreadyApplied("the snapshot has exactly these files already")
    check_folders(changes, tree)
    return changes, [name for name in files if name not in places]


def _merged(path: str, file: File, tree: Overlay) -> File:
    """Merge a whole file with the steps' own version of it, three ways from the pristine one."""
    base, steps = (old.data if old else b"" for old in (tree.base.get(path), tree.get(path)))
    if steps == base and tree.get(path):
        return file
    if tree.get(path) and b"\0" not in file.data + base + steps:
        with scratch_repository(new=file.data, base=base, steps=steps) as git:
            merge = ("merge-file", "--stdout", "new", "base", "steps")
            # The sides give the same result only if there is no conflict to settle.
            if (data := git.run(*merge, "--ours")) == git.run(*merge, "--theirs"):
                return File(data, file.executable)
    raise DoesNotFit(
        f"{shown(path)}: the whole file would undo what an earlier step changed in it",
        f"`patchkit diff {shown(path)}` shows that change. To replace it, copy the file into "
        "snapshot/tree and run `patchkit save`; for a revised folder, add --update.",
    )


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
