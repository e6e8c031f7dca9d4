"""File names and reasons that are not ASCII survive a locale that is not UTF-8."""

import pytest

from tests.support.patches import DIALECTS, case_path

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.mark.slow
def test_import_apply_and_export_work_in_an_ascii_locale(patchkit):
    patchkit("pull", "--from", DIALECTS / "base", env=ASCII)
    patchkit("import", case_path("quoted-path"), "--series", "mine", "--why", "Déjà vu", env=ASCII)
    patchkit("apply", "mine", env=ASCII)
    assert [path.name for path in patchkit.package.rglob("*.jinja")] == ["模板-café.jinja"]
    assert 'why = "Déjà vu"' in (patchkit.root / "patches/mine/series.toml").read_text()
    assert "=?utf-8?" in patchkit("export", "--numbered", env=ASCII).stdout
