"""A plugin for the server's processes: writes down what the drafter computes."""

import json
import os

from patchkit.remote.sglang.cpu_shim.hooks import after_import


def watch(module):
    forward = module.ModelRunner.forward

    def watched(self, batch, *args, **kwargs):
        result = forward(self, batch, *args, **kwargs)
        if self.is_draft_worker:
            hidden = result.logits_output.hidden_states
            blocks = hidden[: len(batch.input_ids)].unflatten(0, (batch.batch_size, -1))
            record = {"blocks": blocks.tolist(), "graph": bool(result.can_run_graph)}
            with open(os.environ["DRAFTER_PROBE_FILE"], "a") as file:
                print(json.dumps(record), file=file)
        return result

    module.ModelRunner.forward = watched


after_import("sglang.srt.model_executor.model_runner", watch)
