"""A launch plugin: opt in to SGLang's FlashInfer plan for masks, and note who took it."""

import os

from patchkit_plugin_probes.probes import SWITCHES

from patchkit.launch.shim.hooks import after_import, edit


def watch_plan(module):
    plan = module.fast_prefill_plan

    def watched(*args, **options):
        if options["custom_mask"] is not None:
            (SWITCHES / f"host-plan-{options['uniform_verify_width']}").touch()
        plan(*args, **options)

    module.fast_prefill_plan = watched


os.environ["SGLANG_OPT_FLASHINFER_VERIFY_HOST_PLAN"] = "1"
BACKEND = "sglang.srt.layers.attention.flashinfer_backend"
edit(BACKEND, "in (torch.bfloat16, torch.float16,", "in (torch.float32, torch.float16,")
after_import(BACKEND, watch_plan)
