import random

import pytest

from chatflow.storage import append_log
from chatflow.storage.append_log import AppendLog
from chatflow.storage.folder import Folder


class Killed(BaseException):
    pass


class SimulatedStore(Folder):
    """A local folder that passes for an object store. It counts the bytes written, and can die at any change."""

    is_local = False

    def __init__(self, path):
        super().__init__(path)
        self.written, self.changes_left = [], None

    def _change(self):
        if self.changes_left is not None:
            self.changes_left -= 1
            if self.changes_left < 0:
                raise Killed

    def write(self, name, data):
        self._change()
        self.written.append(len(data))
        super().write(name, data)

    def write_blocks(self, name, blocks):
        self._change()
        super().write_blocks(name, blocks)

    def remove(self, name):
        for inner in reversed((self / name).names() if "." in name and name.count("/") == 1 else ()):
            self._change()  # a store removes a tree one object at a time, in no promised order
            super().remove(f"{name}/{inner}")
        super().remove(name)


@pytest.fixture(autouse=True)
def without_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def content(log):
    return b"".join(line for _, line in log.lines())


def test_a_log_is_appended_to_cut_read_and_joined(folder, monkeypatch):
    monkeypatch.setattr(append_log, "_RECENT_PARTS", 3)
    folder.write("log", b"old\ntor")
    log = AppendLog(folder, "log")
    for line in (b"a\n", b"bb\n", b"c\n", b"dd\n"):
        log.append(line)
    log.cut(13)
    log.append(b"e\n")

    reader = AppendLog(folder, "log")
    assert list(reader.lines()) == [(0, b"old\n"), (4, b"tor\n"), (8, b"a\n"), (10, b"bb\n"), (13, b"e\n")]
    assert list(reader.tail(5)) == [(10, b"bb\n"), (13, b"e\n")]
    assert list(reader.tail(4)) == [(13, b"e\n")]
    log.join()
    assert folder.names() == ["log"]
    assert folder.read("log") == b"old\ntor\na\nbb\ne\n"


def test_a_store_is_sent_each_byte_at_most_twice(tmp_path):
    store = SimulatedStore(tmp_path)
    log = AppendLog(store, "log")
    for _ in range(200):
        log.append(b"x" * 999 + b"\n")
    assert sum(store.written) < 2 * 200_000
    assert max(store.written) == 64_000
    assert len(list(tmp_path.glob("log.parts/*/*"))) == 3 + 8


@pytest.mark.parametrize("seed", range(3))
def test_a_kill_at_any_moment_leaves_the_log_as_before_or_after_the_change(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(append_log, "_RECENT_PARTS", 4)
    draw, store, lines = random.Random(seed), SimulatedStore(tmp_path), []
    log = AppendLog(store, "log")
    for turn in range(150):
        store.changes_left = draw.randrange(5) if draw.random() < 0.4 else None
        action, after = draw.choices(["append", "cut", "join"], [6, 1, 1])[0], lines
        try:
            if action == "append":
                after = [*lines, b"%d\n" % turn]
                log.append(after[-1])
            elif action == "cut":
                after = lines[: max(len(lines) - draw.randrange(8), 0)]
                log.cut(len(b"".join(after)))
            else:
                log.join()
                assert not lines or store.read("log") == b"".join(lines)
            allowed = [after]
        except Killed:
            log, allowed = AppendLog(store, "log"), [lines, after]
        lines = [line for _, line in AppendLog(store, "log").lines()]
        assert lines in allowed


def test_a_reader_goes_on_when_the_parts_are_joined_under_it(tmp_path):
    log = AppendLog(SimulatedStore(tmp_path), "log")
    for line in (b"a\n", b"b\n", b"c\n"):
        log.append(line)
    lines = AppendLog(Folder(tmp_path), "log").lines()
    first = next(lines)
    log.join()
    assert [first, *lines] == [(0, b"a\n"), (2, b"b\n"), (4, b"c\n")]


def test_a_lost_part_reads_as_one_damaged_line_and_a_local_copy_is_joined_by_its_writer(tmp_path):
    log = AppendLog(SimulatedStore(tmp_path), "log")
    for line in (b"a\n", b"bb\n", b"c\n"):
        log.append(line)
    next(tmp_path.glob("log.parts/recent/*-2-5")).unlink()
    copy = AppendLog(Folder(tmp_path), "log")
    assert content(copy) == b"a\n\0\0\nc\n"
    copy.append(b"d\n")
    assert (tmp_path / "log").read_bytes() == b"a\nc\nd\n"


def test_a_streamed_write_that_fails_leaves_the_old_file(folder):
    def blocks():
        yield b"half"
        raise Killed

    folder.write("file", b"old")
    with pytest.raises(Killed):
        folder.write_blocks("file", blocks())
    assert (folder.names(), folder.read("file")) == (["file"], b"old")
