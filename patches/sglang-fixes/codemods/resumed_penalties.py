"""Have a prefill give the penalizers what its requests have said before."""

from patchkit.codemods import Tree

from .names import PACKAGE


def apply(tree: Tree) -> None:
    prefill = tree.find_function("ScheduleBatch.prepare_for_extend")
    built = "self.sampling_info = SamplingBatchInfo.from_schedule_batch(...)"
    prefill.insert_after(built, "restore_histories(self)")
    prefill.import_from(f"{PACKAGE}.penalties", "restore_histories")
