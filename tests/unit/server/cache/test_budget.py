import os
from contextlib import ExitStack

from hypothesis import given
from hypothesis import strategies as st

from telecine_server.storage.budget import Budget
from telecine_server.storage.folder import Folder

VERBS = "admit", "touch", "pin", "unpin", "reserve", "forget"
ACTIONS = st.tuples(st.sampled_from(VERBS), st.integers(1, 12))


@given(st.lists(ACTIONS, max_size=80))
def test_it_stays_within_the_limit_by_evicting_the_oldest_unpinned(actions):
    held, pins = [], {}  # Held in order of use. An entry's number is its size.

    def evict(key):
        assert key == next(other for other in held if other not in pins)
        held.remove(key)

    budget, reserved = Budget(20, evict), 0
    for action, size in actions:
        key, before = str(size), list(held)
        pinned = sum(int(each) for each in held if each in pins)
        if action == "reserve":
            assert budget.reserve(size) == (size + pinned <= 20)
            if size + pinned <= 20:
                reserved = size
            else:
                assert held == before
        elif action == "forget":
            budget.forget(key)
            held[:] = [each for each in held if each != key]
        elif action == "pin":
            pins.setdefault(key, ExitStack()).enter_context(budget.pin(key))
        elif action == "unpin":
            pins.pop(key, ExitStack()).close()
        elif key in held:
            budget.touch(key) if action == "touch" else budget.admit(key, size)
            held.append(held.pop(held.index(key)))
        elif action == "admit":
            fits = size + pinned + reserved <= 20
            assert budget.admit(key, size) == fits
            if fits:
                held.append(key)
            else:
                assert held == before
        assert budget.used == sum(map(int, held)) + reserved <= 20


def put(folder, name, size=10):
    with folder.draft() as draft:
        draft.write_bytes(bytes(size))
        return folder.publish(draft, name)


def test_a_folder_remembers_the_order_of_use_across_restarts(tmp_path):
    folder = Folder(tmp_path / "files", 30)
    for age, name in enumerate("abc"):
        assert put(folder, name)
        os.utime(tmp_path / "files" / name, (age, age))
    assert folder.find("a")
    assert put(Folder(tmp_path / "files", 30), "d")
    assert sorted(path.name for path in (tmp_path / "files").iterdir()) == ["a", "c", "d"]
    assert (tmp_path / "files").stat().st_mode & 0o077 == 0


def test_a_folder_turned_off_keeps_its_files_and_takes_no_more(tmp_path):
    assert put(Folder(tmp_path, 30), "a")
    assert not put(Folder(tmp_path, 0), "b")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_lowered_budget_removes_a_file_larger_than_itself(tmp_path):
    folder = Folder(tmp_path, 100)
    for age, (name, size) in enumerate({"old": 10, "a": 10, "b": 10, "large": 50}.items()):
        assert put(folder, name, size)
        os.utime(tmp_path / name, (age, age))
    assert Folder(tmp_path, 20).budget.used == 20
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_a_replaced_file_counts_at_its_new_size(tmp_path):
    folder = Folder(tmp_path, 100)
    assert put(folder, "a", 1)
    assert put(folder, "a", 50)
    assert folder.budget.used == 50


def test_a_folder_removed_under_the_server_comes_back(tmp_path):
    folder = Folder(tmp_path / "files", 30)
    (tmp_path / "files").rmdir()
    assert put(folder, "a")
