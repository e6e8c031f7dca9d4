"""export --wheel: the patched package as a wheel, with the same bytes every time."""

import csv
import hashlib
import io
import re
import stat
import zipfile
from collections.abc import Sequence
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.version import InvalidVersion, Version

from patchkit import progress
from patchkit.errors import BadInput
from patchkit.files import Changes, File, shown, write_atomically
from patchkit.packages import SGLANG
from patchkit.remote.site.record import hashes, row_for
from patchkit.snapshot import Lock
from patchkit.wheels import differing_from_record
from patchkit.workflows.exchange.exporting import plan_export
from patchkit.workflows.verify.failures import FailureLog
from patchkit.workspace import Workspace

# What an installer adds to dist-info, and what describes the unpatched files.
_NOT_CARRIED = re.compile(r"RECORD(\.jws|\.p7s)?|INSTALLER|REQUESTED|direct_url\.json|uv_\w+\.json")
_EARLIEST = (1980, 1, 1, 0, 0, 0)  # The earliest date that a zip file can hold.


def export_wheel(workspace: Workspace, names: Sequence[str], folder: Path) -> Path:
    snapshot, computed = plan_export(workspace, names)
    metadata = {n: data for n, data in snapshot.metadata.items() if not _NOT_CARRIED.fullmatch(n)}
    tags = BytesHeaderParser().parsebytes(metadata.get("WHEEL", b"")).get_all("Tag")
    if "METADATA" not in metadata or not tags:
        raise BadInput(
            f"{snapshot.lock.origin} has no dist-info, so the wheel's dependencies are unknown",
            "pull from pypi:VERSION, a wheel or an installed environment.",
        )
    for failure in FailureLog(workspace, snapshot.base().hash(computed.tree.changes)).read():
        progress.warn(f"on this tree, {failure}")
    series = list(dict.fromkeys(result.series.name for result in computed.results))
    version = _local_version(snapshot.lock, series, computed.tree.changes)
    metadata["METADATA"] = re.sub(
        rb"(?m)^Version:[^\r\n]*", f"Version: {version}".encode(), metadata["METADATA"], count=1
    )
    if "top_level.txt" in metadata:
        metadata["top_level.txt"] = f"{SGLANG.name}\n".encode()
    info = f"{SGLANG.distribution}-{version}.dist-info"
    paths = sorted(computed.tree.paths())
    files = {path: file for path in paths if (file := computed.tree.get(path))}
    files |= {f"{info}/{name}": File(metadata[name]) for name in sorted(metadata)}
    files[f"{info}/RECORD"] = File(_record(files, f"{info}/RECORD"))
    columns = zip(*(str(tag).strip().split("-", 2) for tag in tags), strict=False)
    tag = "-".join(".".join(sorted(set(column))) for column in columns)
    path = folder / f"{SGLANG.distribution}-{version}-{tag}.whl"
    # Only what the installer put there is known to be public. A folder may also hold a `.env`.
    listed = hashes(snapshot.metadata.get("RECORD", b""))
    is_public = listed and not differing_from_record(snapshot.base(), snapshot.metadata)
    write_atomically(path, _zipped(files), readers=None if is_public else 0)
    return path


def _local_version(lock: Lock, series: list[str], changes: Changes) -> Version:
    """Such as 0.5.11+ddtree.1a2b3c4, where the last part is a hash of the patched package."""
    digest = hashlib.sha256(lock.content_hash.encode())
    for path, file in sorted(changes.items()):
        content = file and (file.executable, hashlib.sha256(file.data).hexdigest())
        digest.update(repr((shown(path), content)).encode())
    try:
        release = Version(lock.version)
    except InvalidVersion:
        raise BadInput(
            f"{lock.version!r} is not a version that a wheel can have", "pull a release."
        ) from None
    words = re.findall("[a-z0-9]+", " ".join([release.local or "", *series]).lower())
    return Version(f"{release.public}+{'.'.join([*words, digest.hexdigest()[:7]])}")


def _record(files: dict[str, File], own_name: str) -> bytes:
    text = io.StringIO()
    rows = [row_for(name, file.data) for name, file in files.items()]
    csv.writer(text, lineterminator="\n").writerows([*rows, [own_name, "", ""]])
    return text.getvalue().encode()


def _zipped(files: dict[str, File]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive, progress.task("packing", len(files)) as advance:
        for name, file in files.items():
            entry = zipfile.ZipInfo(name, _EARLIEST)
            entry.external_attr = (stat.S_IFREG | (0o755 if file.executable else 0o644)) << 16
            archive.writestr(entry, file.data, zipfile.ZIP_DEFLATED)
            advance(1)
    return buffer.getvalue()
