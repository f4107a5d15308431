"""Whatever STOKER_HOME is, other users cannot read what Stoker keeps there."""

import os
import stat

import pytest


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def open_to_others(folder):
    """Return the files with content that a user outside the owner's group can reach."""
    if not mode(folder) & stat.S_IXOTH:
        return []
    files = [
        path for path in folder.glob("[!.]*") if path.is_file() and path.stat().st_size and mode(path) & stat.S_IROTH
    ]
    return files + [path for inner in folder.iterdir() if inner.is_dir() for path in open_to_others(inner)]


@pytest.mark.parametrize("command", ["run", "runs", "rentals", "exec --gpus 0 true", "restore ../copy.zip"])
def test_an_existing_empty_home_is_made_private(box, command):
    box.steps("- run: echo private")
    if "restore" in command:
        elsewhere = box.env | {"STOKER_HOME": str(box.top / "elsewhere")}
        box.stoker("runs", env=elsewhere)
        box.stoker("backup", "../copy.zip", env=elsewhere)
    box.store.mkdir()
    box.store.chmod(0o755)
    box.stoker(*command.split())
    assert mode(box.store) == 0o700


@pytest.mark.parametrize("kind", ["its own", "sticky", "the user's home", "holds other things", "of another owner"])
def test_opening_a_home_makes_it_private_or_else_stokers_files_in_it(box, kind):
    if kind == "of another owner" and os.geteuid():
        pytest.skip("giving a folder away needs root")
    home = box.home if kind == "the user's home" else box.store
    box.env["STOKER_HOME"] = str(home)
    home.mkdir(exist_ok=True)
    before = 0o1777 if kind == "sticky" else 0o755
    home.chmod(before)
    if kind == "holds other things":
        box.write("logs/server/notes", folder=home)
        box.write("notes", folder=home)
    if kind == "of another owner":
        os.chown(home, 65534, 65534)
    theirs = open_to_others(home)
    box.steps("- run: echo private > made; cat made\n- {uses: actions/upload-artifact@v4, with: {path: made}}")
    box.run()
    assert open_to_others(home) == theirs
    home.chmod(before)
    for path in home.glob("[!.]*"):  # as 0.1.0 left them
        path.chmod(0o755 if path.is_dir() else 0o644)
    box.stoker("gc")
    assert open_to_others(home) == theirs
    assert mode(home) == (0o700 if kind == "its own" else before)
    assert kind != "holds other things" or (home / "logs/server/notes").exists()


def test_a_folder_that_another_user_made_in_a_shared_home_is_refused(box):
    if os.geteuid():
        pytest.skip("giving a folder away needs root")
    (box.store / "logs").mkdir(parents=True)
    box.store.chmod(0o1777)
    os.chown(box.store / "logs", 65534, 65534)
    assert "belongs to another user" in box.stoker("runs", status=3).err
