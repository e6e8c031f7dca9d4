"""Tells the host's memory from the card's on a CPU, and reports what CUDA would refuse.

Each storage is tagged when it is made. The card is `torch.device("cpu", 0)`, or the "cpu" that came
from --device, which is another object than the literal "cpu" in SGLang's source.

As a launch plugin it appends each finding to `mix-ups` among the rig's switches, and goes on.
"""

import os
import sys
from pathlib import Path

import torch
import torch.utils._device as default_device
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

CARD, HOST = torch.device("cpu", 0), torch.device("cpu")
READS = {"item", "tolist", "__bool__", "__int__", "__index__", "__float__", "equal", "allclose"}
UPLOADS = {"tensor", "as_tensor", "new_tensor"}
COPIES = {"copy_", "_foreach_copy_", "to", "cpu", "type_as"}
# These take only a shape or a type from one of their tensors.
UNREAD = {"set_", "__set__", "is_set_to", "_has_compatible_shallow_copy_type"}
UNREAD |= {"view_as", "expand_as", "reshape_as"}


def on_card(tensor):
    return getattr(tensor.untyped_storage(), "on_card", False)


def is_card(device):
    if isinstance(device, torch.device):
        return device == CARD
    return device == "cpu:0" or (device == "cpu" and device is not sys.intern("cpu"))


def tensors(value):
    """Not by torch's pytree, which does not look into a subclass of list."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def destination(function, name, args, kwargs):
    """The device that a call asks for, if any."""
    if name == "cpu":
        return HOST
    for other in args[1:] if name in ("to", "type_as") else ():
        if isinstance(other, torch.Tensor):
            return CARD if on_card(other) else HOST
        if isinstance(other, str | torch.device):
            return other
    if kwargs.get("device") is None and function in default_device._device_constructors():
        return default_device.CURRENT_DEVICE
    return kwargs.get("device")


def mix_up(name, args, mixed):
    """What CUDA refuses at any time."""
    if name in ("__getitem__", "__setitem__"):
        index = tensors(args[1])
        if not on_card(args[0]) and any(on_card(each) and each.dim() for each in index):
            return "a host tensor is indexed by the card's"
        values = [each for each in tensors(args[2:]) if each.dim()]
        if any(each.dim() for each in index) and values and on_card(values[0]) != on_card(args[0]):
            return "index_put mixes host and card"
    elif name == "numpy" and on_card(args[0]):
        return "numpy() of the card's tensor"
    elif mixed and name not in COPIES | UNREAD:
        return f"{name} mixes host and card"
    return None


class TwoMemories(TorchFunctionMode):
    def __init__(self, refuse):
        super().__init__()
        self.refuse = refuse

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            is_device = function.__self__ is torch._C.TensorBase.device
            return CARD if is_device and on_card(args[0]) else function(*args)
        if function is torch.device:
            return CARD if args and is_card(args[0]) else function(*args, **kwargs)
        given = tensors([*args, *kwargs.values()])
        places = [on_card(each) for each in given]
        # A host tensor of no dimensions is passed as a number.
        mixed = any(places) and any(each.dim() and not on_card(each) for each in given)
        if problem := mix_up(name, args, mixed):
            self.refuse(problem)
        asked = destination(function, name, args, kwargs)
        to_card = any(places) if asked is None else is_card(asked)
        moves = name in COPIES | UPLOADS and bool(given) and places[0] != to_card
        if getattr(torch.cpu, "capturing", False):
            uploads = to_card and name in UPLOADS and not isinstance(args[-1], torch.Tensor)
            if moves or uploads or (mixed and name not in UNREAD) or (name in READS and to_card):
                self.refuse(f"{name} crosses between host and card while a graph is captured")
            if not to_card:  # A graph holds none of the host's work.
                with _disable_current_modes():
                    return function(*args, **kwargs)
        result = function(*args, **kwargs)
        if moves and asked is not None and result is given[0]:
            with _disable_current_modes():
                result = result.clone()
        if to_card:
            known = {each.untyped_storage()._cdata for each in given}
            for each in tensors(result):
                if each.untyped_storage()._cdata not in known:
                    each.untyped_storage().on_card = True
        return result

    def watch_triton(self, interpreter):
        run = interpreter.InterpretedFunction.run

        def checked(kernel, *args, **kwargs):
            watching = torch._C._is_torch_function_mode_enabled()
            with torch._C.DisableTorchFunction():
                given = tensors([*args, *kwargs.values()]) if watching else ()
                if any(each.numel() and not on_card(each) for each in given):
                    self.refuse(f"{kernel.fn.__name__} is given host memory")
                return run(kernel, *args, **kwargs)

        interpreter.InterpretedFunction.run = checked


def install():
    from patchkit.remote.sglang.cpu_shim import hooks

    seen = set()

    def note(problem):
        frame, sites = sys._getframe(), []
        while frame:
            if "/sglang/" in (file := frame.f_code.co_filename) and "/remote/" not in file:
                sites.append(f"{file.rpartition('/sglang/')[2]}:{frame.f_lineno}")
            frame = frame.f_back
        if (line := f"{problem} in {' < '.join(sites[:3])}") not in seen:
            seen.add(line)
            with Path(os.environ["DDTREE_PROBE_SWITCHES"], "mix-ups").open("a") as file:
                print(line, file=file)

    memories = TwoMemories(note)
    torch.cpu.current_device = lambda: CARD.type  # It stands for torch.cuda's.

    def watch_scheduler(module):
        init = module.Scheduler.__init__

        def started(self, *args, **kwargs):
            memories.__enter__()
            init(self, *args, **kwargs)

        module.Scheduler.__init__ = started

    # Ahead of the shim's own edit, which turns this "cuda" into the host's "cpu".
    for module in ("mem_cache.memory_pool", "layers.attention.flashinfer_backend"):
        edit = (
            f"sglang.srt.{module}",
            lambda text: text.replace('device="cuda"', 'device="cpu:0"'),
        )
        hooks._rewrites.insert(0, edit)
    hooks.after_import("triton.runtime.interpreter", memories.watch_triton)
    hooks.after_import("sglang.srt.managers.scheduler", watch_scheduler)


if "PATCHKIT_SHIM_TREE" in os.environ:
    install()
