"""What both generations of ModelRunner need, so that DDTree can start them by tier."""

from patchkit.codemods import Class, Tree

from .names import PACKAGE

TYPES = f"""
if TYPE_CHECKING:
    from {PACKAGE}.tiers import Stage
"""
FIELDS = """
# DDTree only: the attention backend and CUDA graphs of each tier of its schedule,
# and whether it has called a start-up method back, with the width that it wants.
ddtree_stages: tuple[Stage, ...] = ()
called_by_ddtree: bool = False
"""
DEFERS = """
def _defers_to_ddtree(self) -> bool:
    is_target = self.spec_algorithm.is_ddtree() and not self.is_draft_worker
    return is_target and not self.called_by_ddtree
"""
AT_WIDTH = f"""
if self._defers_to_ddtree():
    from {PACKAGE}.stages import {{context}}

    with {{context}}(self):
        return self.{{method}}({{arguments}})
"""


def prepare_runner(tree: Tree) -> Class:
    runner = tree.find_class("ModelRunner", file="*/model_executor/model_runner.py")
    runner.add_attribute(FIELDS)
    runner.add_method(DEFERS, after="__init__")
    runner.import_from("typing", "TYPE_CHECKING")
    tree.module(runner.path).insert_before("logger = logging.getLogger(__name__)", TYPES)
    return runner


def run_at_width(tree: Tree, runner: Class, method: str, context: str, arguments: str = "") -> None:
    """Have the target's `method` call itself again, inside that context of stages.py."""
    code = AT_WIDTH.format(context=context, method=method, arguments=arguments)
    tree.find_function(f"ModelRunner.{method}", file=runner.path).prepend(code, below_imports=True)
