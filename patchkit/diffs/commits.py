"""Divide an mbox, or the output of `git show` or `git log -p`, into commits."""

from __future__ import annotations

import email
import email.errors
import email.header
import email.message
import re
from dataclasses import dataclass
from itertools import pairwise

from patchkit.diffs.model import bytes_of, lines_of, readable
from patchkit.errors import BadInput

_ENVELOPE = re.compile(r"From \S+ +[A-Z][a-z]{2},? .{0,40}\d{4}")
_FIELD = re.compile(r"[A-Za-z][\w-]*: ")
_COMMIT = re.compile(r"commit [0-9a-f]{7,64}\b")
_ONE_LINE = re.compile(r"[0-9a-f]{7,64} (?:\((?:HEAD|tag: |origin/)[^)]{0,999}\) )?(.*)")
_DIFFSTAT = re.compile(r" (\d{1,9}) files? changed")
_DIFF = ("diff -", "--- ", "Index: ")
_TAG = re.compile(
    r"^(?:\s*+(?:\[[^\]]{0,80}?(?:PATCH|RFC)[^\]]{0,80}\]|Re:|Fwd?:))+\s*", re.IGNORECASE
)


@dataclass(frozen=True)
class Commit:
    """`lines` is what follows the message, or all the text where only the diff shows its end."""

    lines: list[str]
    subject: str = ""
    message: str | None = None
    charset: str | None = None
    date: str = ""  # Set for `git log`, which may list the newest commit first.
    file_count: int | None = None  # According to the diffstat.
    number: tuple[int, int] | None = None  # From [PATCH 2/3].


def split_commits(lines: list[str]) -> list[Commit]:
    if lines and _ONE_LINE.match(lines[0]) and (logged := _one_line_log(lines)):
        return logged
    commits = []
    for start, end in pairwise([0, *_starts(lines), len(lines)]):
        chunk = lines[start:end]
        if not chunk:
            continue
        if _COMMIT.match(chunk[0]) and _starts_commit(lines, start):
            commits.append(_logged(chunk))
        elif _is_mail(chunk):
            commits.append(_mailed(chunk))
        else:
            commits.append(Commit(chunk))
    # Mails arrive in any order.
    numbers = [commit.number for commit in commits if commit.number]
    if len(set(numbers)) == len(commits) and len({total for _, total in numbers}) == 1:
        commits.sort(key=lambda commit: commit.number or (0, 0))
    return commits


def _one_line_log(lines: list[str]) -> list[Commit]:
    """The commits of `git log -p --oneline`, or none if this is something else."""
    heads = [(at, found[1]) for at, line in enumerate(lines) if (found := _ONE_LINE.match(line))]
    commits = [
        Commit(lines[start + 1 : end], readable(subject).strip(), "", date="unknown")
        for (start, subject), (end, _) in pairwise([*heads, (len(lines), "")])
    ]
    bodies = [commit.lines for commit in commits if commit.lines]
    return commits if all(body[0].startswith(("diff --git ", " ")) for body in bodies) else []


def _starts(lines: list[str]) -> list[int]:
    """A mail's message may list commits above its diffstat, as that of a squash merge does."""
    starts: list[int] = []
    in_message, kept = _is_mail(lines), 0
    for at, line in enumerate(lines):
        if _starts_commit(lines, at):
            starts.append(at)
            if line.startswith("From "):
                in_message, kept = True, len(starts)
        elif in_message and line.startswith(_DIFF):
            in_message = False
        elif in_message and line.rstrip() == "---":
            del starts[kept:]
    return starts


def _starts_commit(lines: list[str], at: int) -> bool:
    return (
        lines[at].startswith(("From ", "commit "))
        and at + 1 < len(lines)
        and bool(_ENVELOPE.match(lines[at]) or _COMMIT.match(lines[at]))
        and bool(_FIELD.match(lines[at + 1]))
    )


def _head_size(lines: list[str]) -> int:
    """Header fields run to the first blank line; a diff right after them ends them too."""
    for at, line in enumerate(lines[1:], 1):
        if line.startswith(_DIFF) or not (
            _FIELD.match(line) or (line[0] in " \t" and line.strip())
        ):
            return at
    return len(lines)


def _is_mail(lines: list[str]) -> bool:
    opens = _ENVELOPE.match(lines[0]) or _FIELD.match(lines[0])
    head = lines[: _head_size(lines)]
    return bool(opens) and any(line.lower().startswith("subject:") for line in head)


def _logged(lines: list[str]) -> Commit:
    """Git indents the message, so nothing in it can be taken for the diff."""
    start = end = _head_size(lines)
    while end < len(lines) and (lines[end].startswith("    ") or not lines[end].strip()):
        end += 1
    text = readable("".join(line[4:].rstrip("\r\n") + "\n" for line in lines[start:end]))
    subject, _, message = text.strip().partition("\n")
    dates = [line.partition(":")[2].strip() for line in lines[:start] if "Date: " in line[:12]]
    return Commit(lines[end:], subject, message, date=dates[-1] if dates else "unknown")


def _mailed(lines: list[str]) -> Commit:
    size = _head_size(lines)
    head = email.message_from_string(readable("".join(lines[:size])))
    subject = _subject(str(head.get("Subject", "")))
    body, charset = lines[size:], _charset(head)
    transfer = str(head.get("Content-Transfer-Encoding", "")).strip().lower()
    if head.get_content_maintype() == "multipart" or transfer in ("base64", "quoted-printable"):
        body, charset = _unwrap(lines)
    if "format=flowed" in str(head.get("Content-Type", "")).lower().replace('"', ""):
        raise BadInput(
            "the mail was sent as format=flowed, which changes the spaces in a patch",
            "ask for it as an attachment, or by `git send-email`.",
        )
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
    return Commit(
        body[at + 1 :], title, to_text(body[:at], charset), charset, file_count=count, number=number
    )


def _subject(raw: str) -> str:
    try:
        if "=?" in raw:
            raw = str(email.header.make_header(email.header.decode_header(raw[:4096])))
    except (ValueError, LookupError, email.errors.MessageError):
        pass  # The subject only names the step, so it may stay as it was written.
    return " ".join(raw.split())


def _charset(message: email.message.Message) -> str | None:
    found = re.search(r'charset="?([\w-]+)', str(message.get("Content-Type", "")), re.ASCII)
    return found[1] if found else None


def _unwrap(lines: list[str]) -> tuple[list[str], str | None]:
    """Decode a MIME mail's text and attachments."""
    try:
        leaves = list(email.message_from_bytes(bytes_of(lines)).walk())
    except (ValueError, TypeError, RecursionError) as error:
        raise BadInput("the mail's MIME structure is malformed", "save its patch.") from error
    body: list[str] = []
    charset = None
    for leaf in leaves:
        payload = leaf.get_payload(decode=True)
        if isinstance(payload, bytes) and payload and leaf.get_content_type() != "text/html":
            charset = charset or _charset(leaf)
            body += lines_of(payload if payload.endswith(b"\n") else payload + b"\n")
    return body, charset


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


def to_text(lines: list[str], charset: str | None) -> str:
    """A message, for people to read."""
    try:
        text = bytes_of(lines).decode(charset or "utf-8")
    except (ValueError, LookupError):
        text = readable("".join(lines))
    return text.replace("\r\n", "\n")
