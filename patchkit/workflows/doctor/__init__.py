"""doctor: put hosts' environments side by side, and say what is wrong with each."""

from patchkit.workflows.doctor.workflow import Examination, examine

__all__ = ["Examination", "examine"]
