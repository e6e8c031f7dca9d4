"""The symlinks that patches add. A wheel has no links, so each becomes a copy of its target."""

import posixpath
from collections.abc import Iterator

from patchkit.diffs import limits
from patchkit.diffs.applying import all_or_none, apply_parts
from patchkit.diffs.model import Part
from patchkit.errors import BadInput, DoesNotFit
from patchkit.files import Changes, File, Files, Overlay, shown

_MAX_HOPS = 40  # As on Linux.
_MAX_COPIES = 100_000
_HINT = "replace the link with the files themselves, and make the patch again."


class Symlinks:
    """Remembers links from one patch to the next, so that a copy follows edits to its target."""

    def __init__(self, targets: dict[str, str] | None = None) -> None:
        self.targets = dict(targets or {})

    def apply(self, parts: list[Part], tree: Files) -> Changes:
        """What the located `parts` change in `tree`, links and regular files alike."""
        links, unlinked = [part for part in parts if part.is_symlink], Changes()
        for part in links:  # First, since a file may take a link's place.
            unlinked |= self._remove(part, tree)
        regular = [part for part in parts if not part.is_symlink]
        written, there = apply_parts(regular, Overlay(tree, unlinked))
        written = unlinked | written
        return all_or_none(written | self._copies(links, Overlay(tree, written)), there, tree)

    def _remove(self, part: Part, tree: Files) -> Changes:
        """The files that go away when `part` deletes a link or points it elsewhere."""
        if part.old is None:
            return {}
        self.targets.pop(part.old, None)
        return dict.fromkeys(_at_or_below(part.old, tree))

    def _copies(self, parts: list[Part], tree: Overlay) -> Changes:
        """Add the links in `parts`, and bring every copy up to date with the patched `tree`."""
        for link in self.targets:
            if edited := next(filter(lambda path: _is_within(path, link), tree.changes), None):
                raise BadInput(
                    f"{shown(edited)}: the patch changes it through the symlink {shown(link)}",
                    _HINT,
                )
        added = {part.new: _target(part) for part in parts if part.new}
        self.targets |= added
        changes: Changes = {}
        size = 0
        for link in self.targets:
            copy: Changes = {}
            for tail, file in self._contents(link, tree, ()):
                copy[link + tail] = file
                limits.check_result(size := size + len(file.data))
                if len(changes) + len(copy) > _MAX_COPIES:
                    raise BadInput(f"{shown(link)}: symlinks add over {_MAX_COPIES:,} files", _HINT)
            present = {path: tree.get(path) for path in _at_or_below(link, tree)}
            if link in added and not copy:
                raise DoesNotFit(
                    f"{shown(link)}: it is a symlink to {added[link]}, which does not exist"
                )
            if link in added and present and present != copy:
                raise DoesNotFit(
                    f"{shown(link)}: the patch adds this symlink, but the name exists already"
                )
            changes |= dict.fromkeys(present) | copy
        return changes

    def _contents(self, link: str, tree: Files, via: tuple[str, ...]) -> Iterator[tuple[str, File]]:
        """Yield each file that `link` leads to, with its path below the link."""
        real = self._resolve(link)
        if link in via or len(via) > _MAX_HOPS or _is_within(link, real):
            raise BadInput(f"{shown(link)}: it is a symlink to a folder that holds it", _HINT)
        inner = [other for other in self.targets if _is_within(other, real)]
        for path in _at_or_below(real, tree):
            if not any(_is_within(path, other) for other in inner) and (file := tree.get(path)):
                yield path.removeprefix(real), file
        for other in inner:
            for tail, file in self._contents(other, tree, (*via, link)):
                yield other.removeprefix(real) + tail, file

    def _resolve(self, link: str) -> str:
        """The path that `link` ends at."""
        package, *waiting = link.split("/")
        done, hops = [package], 0
        while waiting:
            word = waiting.pop(0)
            if word == ".." and done:
                done.pop()
            elif word not in ("", "."):
                done.append(word)
            if done[:1] not in ([], [package]):
                break
            if (target := self.targets.get("/".join(done))) is not None:
                if (hops := hops + 1) > _MAX_HOPS:
                    raise BadInput(
                        f"{shown(link)}: it is a symlink that leads back to itself", _HINT
                    )
                done = [target] if posixpath.isabs(target) else done[:-1]
                waiting = target.split("/") + waiting
        if done[:1] != [package]:
            where = f"{self.targets[link]}, which is outside the package"
            raise BadInput(f"{shown(link)}: it is a symlink to {where}", _HINT)
        return "/".join(done)


def _target(part: Part) -> str:
    lines = [line for hunk in part.hunks for line in hunk.new]
    if len(lines) != 1 or not 0 < len(target := lines[0].rstrip("\r\n")) <= 4096:
        raise BadInput(
            f"{shown(part.name)}: the patch does not say where this symlink points", _HINT
        )
    return target


def _is_within(path: str, top: str) -> bool:
    return f"{path}/".startswith(f"{top}/")


def _at_or_below(top: str, tree: Files) -> list[str]:
    return [top] if tree.get(top) else [path for path in tree.paths() if _is_within(path, top)]
