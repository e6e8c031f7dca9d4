"""Cache each step's result, and reuse it until the step or a file that it read changes.

While a step runs, `WatchedFiles` lists the questions that it asks: this file, the list of paths,
the files that hold this text. Its result is stored with the answers. A later run asks the same
questions again, which is far quicker than running a codemod, and reuses the result if no answer has
changed. The base is part of the key, so only the files that steps changed need be looked at.
"""

from __future__ import annotations

import hashlib
import marshal
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from patchkit.files import Changes, File, Overlay, write_atomically
from patchkit.series.hashing import STEP_ENGINE, engine_hash, hash_files, hash_text, sources_of
from patchkit.series.model import Series, Step
from patchkit.watching import Question, Search

_READS_ELSEWHERE = re.compile(rb"__file__|\bopen\(|\.read_(text|bytes)\(|\benviron\b|\bgetenv\b")


def reads_elsewhere(code: set[Path]) -> bool:
    """Whether these Python files may read more than the tree, so that they must always be run."""
    return any(_READS_ELSEWHERE.search(path.read_bytes()) for path in code)


class StepCache:
    """One cached result for each step. The folder is safe to delete."""

    def __init__(self, folder: Path, base_id: str, *, refresh: bool = False) -> None:
        self._folder, self._base_id, self._refresh = folder, base_id, refresh
        self._new: dict[Path, bytes] = {}
        self._hashes: dict[File, str] = {}
        self._originals: dict[str, File | None] = {}

    def get(self, series: Series, step: Step, tree: Overlay) -> tuple[Any, Changes] | None:
        """The details and changes that `put` stored, if they still hold on `tree`."""
        with suppress(OSError, EOFError, ValueError, TypeError):
            stored = marshal.loads(self._path(series, step).read_bytes())
            key, code, answers, details, changes = stored
            if (
                not self._refresh
                and key == self._key(series, step, {series.folder / name for name in code})
                and all(self._answer(question, tree) == answer for question, answer in answers)
            ):
                return details, {path: file and File(*file) for path, file in changes.items()}
        return None

    def put(
        self,
        series: Series,
        step: Step,
        tree: Overlay,
        *,
        questions: set[Question],
        code: set[Path],
        details: Any,
        changes: Changes,
    ) -> None:
        """Remember a result until `save` writes it. `code` is the series' Python files that ran."""
        self._new[self._path(series, step)] = marshal.dumps(
            (
                self._key(series, step, code),
                [os.path.relpath(path, series.folder) for path in code],
                [(_plain(question), self._answer(question, tree)) for question in questions],
                details,
                {path: file and (file.data, file.executable) for path, file in changes.items()},
            )
        )

    def save(self) -> None:
        with suppress(OSError):
            while self._new:
                write_atomically(*self._new.popitem())

    def _path(self, series: Series, step: Step) -> Path:
        return self._folder / hash_text(series.name, step.name)[:32]

    def _key(self, series: Series, step: Step, code: set[Path]) -> str:
        """The cache key.

        It ignores the series' location, so a copy of a bundled series shares it.
        """
        definition = repr((step.when, step.unless, step.actions)).replace(str(series.folder), "")
        sources = hash_files(series, code | sources_of([step]))
        return hash_text(engine_hash(*STEP_ENGINE), self._base_id, definition, sources)

    def _answer(self, question: Any, tree: Overlay) -> object:
        """A summary of how the changes in `tree` affect one recorded read or search."""
        changes = tree.changes
        if isinstance(question, str):
            return question in changes and self._hash(changes[question])
        if question is None:
            known = tree.base.paths()
            return hash_text(sorted(p for p in changes if (p in known) != bool(changes[p])))
        search, found = Search(*question), []
        for path, file in changes.items():
            if search.finds(path, file):
                found.append((path, self._hash(file)))
            elif search.finds(path, self._original(path, tree)):
                found.append((path, "gone"))
        return hash_text(sorted(found))

    def _original(self, path: str, tree: Overlay) -> File | None:
        if path not in self._originals:
            self._originals[path] = tree.base.get(path)
        return self._originals[path]

    def _hash(self, file: File | None) -> str:
        if file is None:
            return "deleted"
        if file not in self._hashes:
            self._hashes[file] = f"{hashlib.sha256(file.data).hexdigest()} {file.executable}"
        return self._hashes[file]


def _plain(question: Question) -> object:
    return tuple(question) if isinstance(question, Search) else question
