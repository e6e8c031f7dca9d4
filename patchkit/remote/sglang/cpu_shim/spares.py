"""Spare processes that have imported SGLang already, for `multiprocessing` to spawn into.

A server is three or more processes, and each would spend seconds on the same imports. The spares
are forked before any argument is read, and then follow the ordinary spawn protocol, so they get
from their parent only what a spawned process would: its environment and pickled arguments.
"""

import fcntl
import json
import os
import socket
import sys
from collections.abc import Sequence
from multiprocessing import util
from typing import Any

_MAX_DESCRIPTORS = 64


def keep_spares(count: int) -> None:
    spares: list[tuple[int, socket.socket]] = []
    for _ in range(count):
        ours, theirs = socket.socketpair()
        if (pid := os.fork()) == 0:
            for channel in (ours, *(channel for _, channel in spares)):
                channel.close()
            _await_work(theirs)
        theirs.close()
        spares.append((pid, ours))
    spawn = util.spawnv_passfds

    def spawn_into_spare(path: Any, arguments: Sequence[Any], descriptors: Sequence[int]) -> int:
        if not spares or arguments[-1] != "--multiprocessing-fork":
            return spawn(path, arguments, descriptors)
        pid, channel = spares.pop()
        work = {"code": arguments[-2], "environ": dict(os.environ), "numbers": list(descriptors)}
        with channel:
            socket.send_fds(channel, [b"!"], descriptors)
            channel.sendall(json.dumps(work).encode())
        return pid

    util.spawnv_passfds = spawn_into_spare  # type: ignore[assignment]


def _await_work(channel: socket.socket) -> None:
    with channel, channel.makefile("rb") as stream:
        message, received, _, _ = socket.recv_fds(channel, 1, _MAX_DESCRIPTORS)
        if not message:
            os._exit(0)
        work = json.load(stream)
    # The pickled arguments name descriptors by the parent's numbers.
    aside = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(work["numbers"]) + 1) for fd in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(aside, work["numbers"], strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(work["environ"])
    sys.argv[1:] = ["--multiprocessing-fork"]
    exec(work["code"], {})
    sys.exit()
