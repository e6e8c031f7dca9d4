from patchkit.remote.logs import telling_lines

NOISE = "[2026-01-01 10:00:00] Ignore import error when loading sglang.srt.models.x: No module\n"
FRAMES = '  File "scheduler.py", line 1, in run\n    step()\n    ^^^^^^\n'
CRASH = (
    "[2026-01-01 10:00:01] Scheduler hit an exception: Traceback (most recent call last):\n"
    f"{FRAMES * 30}RuntimeError: shape mismatch\n\n"
    "[2026-01-01 10:00:01] Received sigquit from a child process.\n"
    f"Traceback (most recent call last):\n{FRAMES}EOFError\n"
)


def test_the_first_process_to_die_is_quoted_and_not_those_that_it_took_along():
    lines = telling_lines(NOISE * 50 + CRASH, limit=5)
    assert lines == [*FRAMES.splitlines()[:2] * 2, "RuntimeError: shape mismatch"]


def test_a_traceback_that_was_only_logged_gives_way_to_the_fatal_one():
    logged = f"Traceback (most recent call last):\n{FRAMES}ImportError: optional\n"
    assert telling_lines(logged + CRASH)[-1] == "RuntimeError: shape mismatch"


def test_a_chained_exception_is_followed_to_its_end():
    log = (
        f"Traceback (most recent call last):\n{FRAMES}IndexError: cause\n\n"
        "The above exception was the direct cause of the following exception:\n\n"
        f"Traceback (most recent call last):\n{FRAMES}InterpreterError: effect\n"
    )
    assert {"IndexError: cause", "InterpreterError: effect"} <= set(telling_lines(log))


def test_without_a_traceback_errors_are_found_among_the_noise():
    log = "ERROR: address already in use\n" + NOISE * 50 + "x" * 5000
    lines = telling_lines(log)
    assert lines[0] == "ERROR: address already in use"
    assert len(lines) == 4
    assert len(lines[-1]) < 400
