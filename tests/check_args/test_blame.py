import runpy

import pytest

from patchkit.remote.sglang.check_args import hardware
from patchkit.remote.sglang.check_args.blame import blame

SOURCE = """\
import json
class Args:
    steps, top_k, api_key, tokens = None, 4, "hunter2-hunter2", [1]
    def check(self, text):
        if is_cuda():
            pass
        elif self.steps is None:
            json.loads(text)
            assert (
                self.top_k is None
                or not (self.api_key and self.tokens.pop())
            )
def is_cuda():
    return False
"""


@pytest.fixture
def fail(tmp_path):
    (tmp_path / "srt").mkdir()
    (tmp_path / "srt" / "server_args.py").write_text(SOURCE)

    def run(text):
        arguments = runpy.run_path(str(tmp_path / "srt" / "server_args.py"))["Args"]()
        with (
            hardware.questions_asked(f"{tmp_path}/") as asked,
            pytest.raises((AssertionError, ValueError)) as caught,
        ):
            arguments.check(text)
        return blame(caught.value, f"{tmp_path}/"), asked

    return run


def test_a_bare_assert_is_shown_whole_with_its_conditions_and_values_but_no_secret(fail):
    found, _ = fail("1")
    assert (found["path"], found["line"], found["function"]) == ("srt/server_args.py", 9, "check")
    assert found["source"].splitlines()[0::3] == ["assert (", ")"]
    assert found["conditions"] == ["not is_cuda()", "self.steps is None"]
    assert found["values"] == {"top_k": "4", "api_key": "***", "steps": "None"}


def test_a_failure_in_a_library_is_blamed_on_the_line_that_called_it(fail):
    found, _ = fail("{")
    assert (found["source"], found["values"]["text"]) == ("json.loads(text)", "'{'")


def test_the_lines_that_asked_about_the_hardware_are_noted(fail):
    assert fail("1")[1] == {"srt/server_args.py:5": "check"}
