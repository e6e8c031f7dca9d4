import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from patchkit.remote.caching import cached


def test_an_interrupted_build_leaves_nothing_that_could_be_used(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached(tmp_path / "thing", interrupted)
    assert [path.name for path in tmp_path.iterdir()] == ["thing.lock"]


def test_what_a_killed_build_left_is_no_part_of_the_next(tmp_path):
    (tmp_path / "thing.partial" / "half").mkdir(parents=True)
    folder = cached(tmp_path / "thing", lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]


def test_a_second_builder_waits_and_takes_the_first_ones_work(tmp_path):
    waiting, builds, others = threading.Event(), [], []
    with ThreadPoolExecutor() as pool:

        def build(folder):
            others.append(pool.submit(cached, tmp_path / "thing", builds.append, waiting.set))
            assert waiting.wait(60)

        assert cached(tmp_path / "thing", build) == others[0].result()
    assert not builds
