"""The phases that follow `operations.prepare_*`, each a request of its own.

    prepare -> switch -> restart -> confirm
    abort, at any point before confirm, puts back the files and the servers

The host waits between them, so a sender can bring several hosts through one phase before any
starts the next. If the next request does not come, the host aborts by itself.
"""

from collections.abc import Callable
from typing import Any

from patchkit.errors import CheckFailed, PatchkitError, Unreachable
from patchkit.remote.deploy.messages import DeployResult
from patchkit.remote.deploy.transaction import Transaction
from patchkit.remote.errors import as_error
from patchkit.remote.session import Session


def switch(session: Session) -> None:
    """All or nothing: a failure ends the transaction, with the host as it was."""
    _open(session).switch()


def restart(session: Session) -> None:
    """After a failure the transaction stays open, for `abort`."""
    _open(session).restart()


def confirm(session: Session) -> DeployResult:
    return _open(session).confirm()


def abort(session: Session) -> str:
    """Returns how the host stands now, in a sentence."""
    return _open(session).abort()


def carry_out(call: Callable[[Callable[[Session], Any]], Any]) -> DeployResult:
    """The sender's side, for one prepared host on its own. `call` runs a phase there."""
    call(switch)
    try:
        call(restart)
    except Unreachable:
        raise
    except Exception as caught:  # In the Ansible role, no agent has made it a PatchkitError.
        failure = as_error(caught)
        try:
            outcome = call(abort)
        except PatchkitError as error:
            raise type(error)(f"{failure.message}\n{error.message}", error.hint) from error
        hint = "the log shows why. --no-restart switches the files and leaves the service alone."
        raise CheckFailed(f"{failure.message}\n{outcome}", failure.hint or hint) from caught
    result: DeployResult = call(confirm)
    return result


def _open(session: Session) -> Transaction:
    if not isinstance(session.unfinished, Transaction):
        raise CheckFailed(
            session.abandoned or "no deployment is under way", "run the command again."
        )
    return session.unfinished
