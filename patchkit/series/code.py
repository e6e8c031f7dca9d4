"""Load a series' own Python: its codemods and checks."""

import hashlib
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from patchkit.errors import BadInput, PatchkitError
from patchkit.files import check_size
from patchkit.remote.loading import load_by_location
from patchkit.series.model import Series


def load_module(series: Series, path: str | Path) -> ModuleType:
    """Run a file of the series afresh. It may import its neighbours with `from . import x`."""
    file = Path(os.path.abspath(series.folder / path))
    root = series.folder if file.is_relative_to(series.folder) else file.parent
    package = f"patchkit_series_{hashlib.sha256(os.fsencode(root)).hexdigest()[:12]}"
    with locating_errors(series):
        check_size(file, file.stat().st_size)
        return load_by_location(package, file, root)


@contextmanager
def locating_errors(series: Series) -> Iterator[None]:
    """Report a crash in the series' code by its file and line."""
    try:
        yield
    except PatchkitError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(series.folder)]
        place = f"{own[-1].filename}:{own[-1].lineno}" if own else str(series.folder)
        if isinstance(error, SyntaxError) and error.filename:
            place = f"{error.filename}:{error.lineno}"
        raise BadInput(
            f"{place}: {type(error).__name__}: {error}", f"correct the code of {series.name}."
        ) from error
