import os
from contextlib import ExitStack

from hypothesis import given
from hypothesis import strategies as st

from telecine_server.storage.budget import Budget
from telecine_server.storage.folder import Folder

ACTIONS = st.tuples(st.sampled_from(["admit", "touch", "pin", "unpin"]), st.integers(1, 12))


@given(st.lists(ACTIONS, max_size=80))
def test_it_stays_within_the_limit_by_evicting_the_oldest_unpinned(actions):
    held, pins = [], {}  # Held in order of use. An entry's number is its size.

    def evict(key):
        assert key == next(other for other in held if other not in pins)
        held.remove(key)

    budget = Budget(20, evict)
    for action, size in actions:
        key = str(size)
        if action == "pin":
            pins.setdefault(key, ExitStack()).enter_context(budget.pin(key))
        elif action == "unpin":
            pins.pop(key, ExitStack()).close()
        elif key in held:
            budget.touch(key) if action == "touch" else budget.admit(key, size)
            held.append(held.pop(held.index(key)))
        elif action == "admit":
            before, fits = list(held), size + sum(int(k) for k in held if k in pins) <= 20
            assert budget.admit(key, size) == fits
            if fits:
                held.append(key)
            else:
                assert held == before
        assert budget.used == sum(map(int, held)) <= 20


def put(folder, name):
    with folder.draft() as draft:
        draft.write_bytes(bytes(10))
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
