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
