"""Run a program on a host, beside a staged copy of a tree."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from patchkit.files import File, Files
from patchkit.hosts.connection import Connection, connect
from patchkit.hosts.host import Host
from patchkit.hosts.memo import hash_files
from patchkit.remote import staging
from patchkit.remote.staging import TREE

_BATCH = 16 << 20


def run_staged(
    host: Host,
    *,
    tree: Files | None,
    files: Mapping[str, bytes],
    argv: Sequence[str],
    on_line: Callable[[str], None],
    timeout: float,
    version: str | None = None,
) -> int:
    """Run the host's Python with `argv` in a temporary folder, and return its exit status.

    The folder holds `files`, and `tree` as tree/sglang/ with the host's own compiled files.
    A host whose SGLang is not of `version` is refused. The program, all that it started and the
    folder go when it ends, when `timeout` passes and when the connection drops.
    """
    with connect(host) as connection:
        if tree is not None:
            hashes = hash_files(tree)
            missing = connection.call(staging.copy_tree, files=hashes, version=version)
            wanted = ((f"{TREE}/{path}", tree.get(path)) for path in hashes.keys() & set(missing))
            _send(connection, ((path, file) for path, file in wanted if file))
        _send(connection, ((path, File(data)) for path, data in files.items()))
        status = None
        for item in connection.stream(staging.run, arguments=list(argv), timeout=timeout):
            if isinstance(item, str):
                on_line(item)
            else:
                status = item
        if not isinstance(status, int):
            raise connection.nonsense("no exit status")
        return status


def _send(connection: Connection, files: Iterable[tuple[str, File]]) -> None:
    batch, size = {}, 0
    for path, file in files:
        batch[path] = (file.data, file.executable)
        size += len(file.data)
        if size > _BATCH:
            connection.call(staging.put, files=batch)
            batch, size = {}, 0
    connection.call(staging.put, files=batch)
