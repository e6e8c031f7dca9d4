"""Check that every service of the install can start on the incoming tree, with its flags."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from patchkit.errors import Refused
from patchkit.remote.deploy.service_plan import ServicePlan
from patchkit.remote.deploy.trial import Trial
from patchkit.remote.errors import indent
from patchkit.remote.session import Session
from patchkit.remote.sglang import probe
from patchkit.remote.sglang.flags import ALGORITHM
from patchkit.remote.sglang.launch_command import takeover
from patchkit.remote.sglang.launch_command.command import Command, flag_groups

_UNSURE = re.compile(r"[$`]|%[a-zA-Z]")  # What a shell or systemd has yet to fill in.


class StartCheck(NamedTuple):
    """`leaving` are the `enabled_by` flags of the series that go, for when no parser loads."""

    session: Session
    new: Trial
    old: Trial
    leaving: Sequence[str]
    force: bool
    is_rollback: bool

    def require(self, each: ServicePlan) -> None:
        """Raise Refused if the service could not start."""
        if self.force and not each.is_named:
            return
        refusals = []
        for own in each.own.commands or [Command(())] * bool(each.new_flags):
            try:
                self._require_known(each, own)
                if each.is_trusted:
                    self._require_accepted(each, own)
            except Refused as refusal:
                refusals.append(refusal)
        # Of a script's branches, one that works may be the one that runs.
        if refusals and not (each.own.branches and len(refusals) < len(each.own.commands)):
            raise refusals[0]
        if each.is_named and not self.is_rollback:
            self._require_removals(each)
        is_up_to_chance = not any(_is_certain(command, each) for command in each.commands)
        if each.is_named and not each.restarts and is_up_to_chance:
            self.session.warn(f"the whole command of {each.name} is not known, so it was not tried")

    def _require_known(self, each: ServicePlan, own: Command) -> None:
        """Flag by flag, which needs no model, and allows for what a script leaves open."""
        command = own.with_deployed(each.new_flags)
        unknown = self._unknown(self.new, command, each)
        if unknown and not (each.is_named and own.is_standard):
            # These are a launcher's own, or a unit's that cannot start today either.
            before = self._unknown(self.old, own, each)
            unknown = [flag for flag in unknown if flag not in before]
        if unknown:
            raise Refused(
                f"the incoming tree does not accept these flags of {each.name}\n{indent(unknown)}",
                "nothing was changed, since it would not start. Apply the series that has them, or "
                "correct `flags` or its own command. In `flags` they come and go with the files.",
            )

    def _unknown(self, tree: Trial, command: Command, each: ServicePlan) -> list[str]:
        written = flag_groups(command.arguments)
        flags = [
            (group[0], group[1:] if group in written and _are_sure(group, each) else None)
            for group in flag_groups(command.flags)
        ]
        tree.ask(probe.enter, command.folder)
        if (unknown := tree.ask(probe.unknown_flags, flags)) is None:
            self.session.warn("SGLang's parser does not load, so the flags were not checked")
            leaving = self.leaving if tree is self.new else ()
            return [flags for flags in leaving if command.switches_on(flags)]
        name = command.value_of(ALGORITHM)
        # A name that neither tree's lookup has is an alias, which the argument handling replaces.
        if name and tree.ask(probe.lacks_algorithm, name):
            unknown += [f"{ALGORITHM} {name}"] * (not self.old.ask(probe.lacks_algorithm, name))
        return list(dict.fromkeys(unknown))

    def _require_accepted(self, each: ServicePlan, own: Command) -> None:
        """The whole command, through SGLang's own checks.

        They may fail only here, for want of the service's rights, so today's command is tried too.
        """
        command, today = own.with_deployed(each.new_flags), own.with_deployed(each.old_flags)
        if not _is_certain(command, each) or not (raised := self.new.try_command(command)):
            return
        before = None if raised.needs_download else self.old.try_command(today)
        is_new = not before and not raised.needs_download
        is_likely = False
        if before and raised.is_refusal and each.is_named and not self.is_rollback:
            runs_so = any(server.command.flags == today.flags for server in each.running)
            is_likely = not (runs_so and before.error == raised.error)
        # A restart settles the question, and goes back if it must.
        if (is_new and not (self.force and each.restarts)) or (is_likely and not self.force):
            raise Refused(
                f"the incoming tree refuses the command of {each.name}\n{indent([str(raised)])}",
                "nothing was changed, since it would not start. Correct it, or `flags`, where "
                '"!--x" removes the flag --x. If it fails only for this user, pass --force.',
            )
        if each.is_named:
            self.session.warn(f"SGLang's checks of the command did not get through here: {raised}")

    def _require_removals(self, each: ServicePlan) -> None:
        """A flag that `flags` removes may also be set by an alias or in a --config file."""
        added = [group[0] for group in flag_groups(each.new_flags)]
        removed = sorted(takeover.names_in(each.new_flags) - set(added))
        for own, command in zip(each.own.commands, each.commands, strict=True) if removed else ():
            staying = [group[0] for group in flag_groups(command.flags) if group[0] not in added]
            setting = self.new.ask(probe.settings_of, [*removed, *staying]) or {}
            for name in removed:
                same = [n for n in staying if setting.get(n, n) == setting.get(name, name)]
                if same:
                    where = "in its --config file" if name in same else f"as {same[0]}"
                    raise Refused(
                        f"`flags` removes {name}, but the service also sets it {where}",
                        "nothing was changed. Remove it by the name that its command line has, or "
                        "edit that file.",
                    )
                if setting and name not in setting and own.value_of(name) is None:
                    raise Refused(
                        f"`flags` removes {name}, which neither the service nor SGLang has",
                        "nothing was changed. Check its spelling.",
                    )


def _is_certain(command: Command, each: ServicePlan) -> bool:
    return command.is_standard and _are_sure(command.arguments, each)


def _are_sure(words: Sequence[str], each: ServicePlan) -> bool:
    literal = {*each.new_flags, *(word for s in each.running for word in s.command.arguments)}
    return not any(_UNSURE.search(word) for word in words if word not in literal)
