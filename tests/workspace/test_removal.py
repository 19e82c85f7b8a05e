import os

from kernelexec.workspace import remove_tree


def test_locked_directories_and_links(root, folder, outside):
    folder.write("a/b/file", "")
    (root / "a/link").symlink_to(outside)
    os.mkfifo(root / "fifo")
    (root / "a/b").chmod(0o500)
    (root / "a").chmod(0)
    root.chmod(0)
    remove_tree(root)
    assert not root.exists()


def test_a_very_deep_tree(root, deep_tree):
    remove_tree(root)
    assert not root.exists()


def test_a_link_or_nothing_at_the_path(root, outside):
    (root / "link").symlink_to(outside)
    for name in ("link", "missing", "missing/too"):
        remove_tree(root / name)
    assert os.listdir(root) == []
