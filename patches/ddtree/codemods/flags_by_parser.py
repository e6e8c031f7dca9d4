"""Add DDTree's flags where each is a plain field and a call of `add_argument`."""

from patchkit.codemods import Tree

from .arguments import FLAGS, Flag


def apply(tree: Tree) -> None:
    server_args = tree.find_class(
        "ServerArgs", containing="speculative_dflash_block_size: ... = ..."
    )
    fields = "".join(f"{flag.field}: {flag.kind} = {flag.default}\n" for flag in FLAGS)
    server_args.add_member(fields, after="speculative_dflash_block_size")
    server_args.insert_after(
        'parser.add_argument("--speculative-dflash-block-size", ...)', "".join(map(_added, FLAGS))
    )


def _added(flag: Flag) -> str:
    kind = flag.kind.removeprefix("Optional[").removesuffix("]")
    items = (
        f'"--{flag.field.replace("_", "-")}"',
        'action="store_true"' if kind == "bool" else f"type={kind}",
        f"help={flag.help_literal}",
        f"default=ServerArgs.{flag.field}",
    )
    return "parser.add_argument(\n" + "".join(f"    {item},\n" for item in items) + ")\n"
