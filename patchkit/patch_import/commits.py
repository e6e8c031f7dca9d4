"""Divide an mbox, or the output of `git show` or `git log -p`, into commits.

`git mailsplit` splits an mbox, and the `email` package decodes each mail. `git mailinfo` would end
the message at a diff that it merely quotes, and keeps the HTML copy of a multipart mail.
"""

import email
import email.policy
import re
from dataclasses import dataclass
from itertools import pairwise

from patchkit.diffs.model import bytes_of, lines_of
from patchkit.errors import BadInput
from patchkit.git import scratch_repository

_FIELD = re.compile(r"[A-Za-z][\w-]*: ", re.ASCII)
_COMMIT = re.compile(r"commit [0-9a-f]{7,64}\b")
_ONE_LINE = re.compile(r"[0-9a-f]{7,64} (?:\((?:HEAD|tag: |origin/)[^)]{0,999}\) )?(.*)")
_DIFFSTAT = re.compile(r" (\d{1,9}) files? changed")
_DIFF = ("diff -", "--- ", "Index: ")
_TAG = re.compile(
    r"^(?:\s*+(?:\[[^\]]{0,80}?(?:PATCH|RFC)[^\]]{0,80}\]|Re:|Fwd?:))+\s*", re.IGNORECASE
)


@dataclass(frozen=True)
class Commit:
    """One commit's text.

    `lines` is what follows the message. If nothing but the diff marks the end of the message,
    `lines` is the whole text.
    """

    lines: list[str]
    subject: str = ""
    message: str | None = None
    charset: str = "utf-8"
    date: str = ""  # Set for `git log`, which may list the newest commit first.
    file_count: int | None = None  # According to the diffstat.
    number: tuple[int, int] | None = None  # From [PATCH 2/3].


def split_commits(lines: list[str]) -> list[Commit]:
    if lines and _ONE_LINE.match(lines[0]) and (logged := _one_line_log(lines)):
        return logged
    commits = []
    for piece in filter(None, _split_mbox(lines)):
        first, *others = (piece[a:b] for a, b in pairwise([0, *_log_starts(piece), len(piece)]))
        if first:
            commits.append(_mailed(first) if _is_mail(first) else Commit(first))
        commits += map(_logged, others)
    # Mails arrive in any order.
    numbers = [commit.number for commit in commits if commit.number]
    if len(set(numbers)) == len(commits) and len({total for _, total in numbers}) == 1:
        commits.sort(key=lambda commit: commit.number or (0, 0))
    return commits


def _split_mbox(lines: list[str]) -> list[list[str]]:
    """Any text above the first mail, and then each mail."""
    if not any(line.startswith("From ") for line in lines):
        return [lines]
    # git takes its input for an mbox only if the first line is like this one.
    opening = b"From patchkit Mon Sep 17 00:00:00 2001\n"
    with scratch_repository(mbox=opening + bytes_of(lines)) as git:
        git.run("mailsplit", "--keep-cr", "-d9", "-o.", "mbox")
        above, *mails = (lines_of(path.read_bytes()) for path in sorted(git.root.glob("[0-9]*")))
    pieces = [above[1:]]
    for mail in mails:
        if _has_fields(mail, 0):
            pieces.append(mail)
        else:  # A sentence that starts with "From" and has a time in it.
            pieces[-1] += mail
    return pieces


def _has_fields(lines: list[str], at: int) -> bool:
    """Whether header fields follow line `at`, as they do in a mail or in `git log`."""
    return at + 1 < len(lines) and bool(_FIELD.match(lines[at + 1]))


def _log_starts(lines: list[str]) -> list[int]:
    """The lines at which `git log` entries start.

    Commits listed above a mail's diffstat, as in a squash merge's message, do not count.
    """
    starts: list[int] = []
    in_message = _is_mail(lines)
    for at, line in enumerate(lines):
        if _COMMIT.match(line) and _has_fields(lines, at):
            starts.append(at)
        elif in_message and line.startswith(_DIFF):
            in_message = False
        elif in_message and line.rstrip() == "---":
            starts.clear()
    return starts


def _one_line_log(lines: list[str]) -> list[Commit]:
    """The commits of `git log -p --oneline`, or none if this is something else."""
    heads = [(at, found[1]) for at, line in enumerate(lines) if (found := _ONE_LINE.match(line))]
    commits = [
        Commit(lines[start + 1 : end], message_text([subject]).strip(), "", date="unknown")
        for (start, subject), (end, _) in pairwise([*heads, (len(lines), "")])
    ]
    bodies = [commit.lines for commit in commits if commit.lines]
    return commits if all(body[0].startswith(("diff --git ", " ")) for body in bodies) else []


def _head_size(lines: list[str]) -> int:
    """The number of header lines. They end at the first blank line, or where a diff starts."""
    for at, line in enumerate(lines[1:], 1):
        if line.startswith(_DIFF) or not (
            _FIELD.match(line) or (line[0] in " \t" and line.strip())
        ):
            return at
    return len(lines)


def _is_mail(lines: list[str]) -> bool:
    opens = lines[0].startswith("From ") or _FIELD.match(lines[0])
    head = lines[: _head_size(lines)]
    return bool(opens) and any(line.lower().startswith("subject:") for line in head)


def _logged(lines: list[str]) -> Commit:
    """Read one `git log` entry. git indents the message, so none of it looks like the diff."""
    start = end = _head_size(lines)
    while end < len(lines) and (lines[end].startswith("    ") or not lines[end].strip()):
        end += 1
    text = message_text([line[4:] or "\n" for line in lines[start:end]])
    subject, _, message = text.strip().partition("\n")
    dates = [line.partition(":")[2].strip() for line in lines[:start] if "Date: " in line[:12]]
    return Commit(lines[end:], subject, message, date=dates[-1] if dates else "unknown")


def _mailed(lines: list[str]) -> Commit:
    subject, body, charset = _decode_mail(lines)
    title = _TAG.sub("", subject) or "(no subject)"
    tag = re.match(r"(?:\[[^\]]{0,80}\] ?)?\[[^\]]{0,80}\b(\d{1,6})/(\d{1,6})\]", subject)
    number = (int(tag[1]), int(tag[2])) if tag else None
    if number and not number[0]:
        # A cover letter. Any diff in it compares two versions of the series.
        return Commit([], title, "", number=number)
    stats = _diffstats(body)
    if len(stats) > 1:
        raise BadInput(
            f"the commit message of {title!r} quotes a whole patch, so the diff is ambiguous",
            "delete the quoted patch from the message.",
        )
    if not stats:
        return Commit(body, title, charset=charset, number=number)
    at, count = stats[0]
    message = message_text(body[:at], charset)
    return Commit(body[at + 1 :], title, message, charset, file_count=count, number=number)


def _decode_mail(lines: list[str]) -> tuple[str, list[str], str]:
    """The subject, the lines of the text and of all attachments, and the text's character set."""
    size = _head_size(lines)
    gap = b"\n" if "".join(lines[size : size + 1]).strip() else b""
    try:
        mail = email.message_from_bytes(bytes_of(lines[:size]) + gap + bytes_of(lines[size:]))
        leaves = [m for m in mail.walk() if m is mail or m.get_content_type() != "text/html"]
        # The header parser takes quadratic time, so it gets no more than a subject can need.
        raw = next(value for key, value in mail.raw_items() if key.lower() == "subject")[:4096]
        subject = " ".join(email.policy.default.header_fetch_parse("Subject", raw).split())
    except (ValueError, TypeError, RecursionError, StopIteration) as error:
        raise BadInput("the mail's MIME structure is malformed", "save its patch.") from error
    if str(mail.get_param("format")).lower() == "flowed":
        raise BadInput(
            "the mail was sent as format=flowed, which changes the spaces in a patch",
            "ask for it as an attachment, or by `git send-email`.",
        )
    body: list[str] = []
    for leaf in leaves:
        if isinstance(payload := leaf.get_payload(decode=True), bytes) and payload:
            body += lines_of(payload if payload.endswith(b"\n") else payload + b"\n")
    return subject, body, next(filter(None, mail.get_charsets()), "utf-8")


def _diffstats(body: list[str]) -> list[tuple[int, int]]:
    """Each `---` line that has a diffstat below it, and the number of files counted there."""
    found = []
    rule = None
    for at, line in enumerate(body):
        if line.rstrip() == "---":
            rule = at
        elif line.startswith(_DIFF):
            rule = None
        elif rule is not None and (stat := _DIFFSTAT.match(line)):
            found.append((rule, int(stat[1])))
            rule = None
    return found


def message_text(lines: list[str], charset: str = "utf-8") -> str:
    """A commit message, for people to read, in the character set that its mail declares."""
    try:
        return bytes_of(lines).decode(charset, "replace").replace("\r\n", "\n")
    except (LookupError, ValueError):  # Mailers declare names such as "unknown-8bit".
        return message_text(lines)
