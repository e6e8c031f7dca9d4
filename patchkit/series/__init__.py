"""A series: its series.toml, its steps, and what they do to a tree."""

from patchkit.series.catalog import available, find, resolve
from patchkit.series.code import load_module
from patchkit.series.hashing import fingerprint
from patchkit.series.model import Action, Condition, Series, Step
from patchkit.series.planning import Outcome, Plan, StepResult, plan, run_step

__all__ = [
    "Action",
    "Condition",
    "Outcome",
    "Plan",
    "Series",
    "Step",
    "StepResult",
    "available",
    "find",
    "fingerprint",
    "load_module",
    "plan",
    "resolve",
    "run_step",
]
