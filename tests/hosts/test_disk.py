from patchkit.remote.site import disk


def test_a_wide_tree_is_removed_whole_and_its_links_are_not_followed(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/kept").touch()
    for number in range(20):
        folder = tmp_path / f"tree/{number}/below"
        folder.mkdir(parents=True)
        (folder / "link").symlink_to(tmp_path / "outside")
        folder.chmod(0o500)
    disk.remove_tree(tmp_path / "tree")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["kept", "outside"]


def test_a_file_is_private_until_it_has_its_rights(tmp_path, monkeypatch):
    monkeypatch.setattr(disk.Rights, "give", lambda *_: None)
    disk.create(tmp_path / "file", b"token")
    assert (tmp_path / "file").stat().st_mode & 0o077 == 0
