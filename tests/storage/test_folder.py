import os
import pickle
import resource
import subprocess
import sys
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import quote

import pytest

from chatflow.config.addresses import without_credentials
from chatflow.records.errors import ChatflowError, RunFailed
from chatflow.storage.folder import Folder, Missing


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_files_are_written_listed_and_removed(any_folder):
    assert not any_folder.exists() and any_folder.names() == []
    any_folder.write("a b/c.gz", b"old")
    any_folder.write("a b/c.gz", b"not compressed")
    any_folder.write("empty", b"")
    assert any_folder.exists() and any_folder.exists("a b") and not any_folder.exists("a")
    assert any_folder.names() == ["a b", "empty"]
    assert (any_folder / "a b").read("c.gz") == b"not compressed" and any_folder.read("empty") == b""
    assert any_folder.record("a b/c.gz") == {"size": 14, "crc32": zlib.crc32(b"not compressed")}
    assert any_folder.size("a b/c.gz") == 14 and any_folder.size("empty") == 0 and any_folder.exists("empty")
    assert any_folder.sizes() == {"a b/c.gz": 14, "empty": 0} and (any_folder / "a").sizes() == {}
    with pytest.raises(Missing):
        any_folder.read("a b")
    for name in ("a b", "empty", "never there"):
        any_folder.remove(name)
    assert any_folder.names() == []


def test_a_tree_is_removed_with_the_folders_that_were_emptied_before(any_folder):
    for name in ("a/b/c/d", "ab"):
        any_folder.write(name, b"1")
    any_folder.remove("a/b/c/d")
    any_folder.remove("a")
    assert any_folder.names() == ["ab"]


def test_a_name_may_hold_any_character(any_folder):
    name = "é+%41 #?&=:@'/ü~*"
    any_folder.write(name, b"1")
    assert any_folder.read(name) == b"1" and any_folder.sizes() == {name: 1}
    assert any_folder.names() == [name.partition("/")[0]]


def test_a_missing_file_is_told_from_other_failures(any_folder):
    with pytest.raises(Missing, match=r"cannot read .*/nothing"):
        any_folder.read("nothing")


def test_append_makes_and_extends_a_file(tmp_path):
    Folder(tmp_path).append("logs/metrics.jsonl", b"1\n")
    Folder(tmp_path).append("logs/metrics.jsonl", b"2\n")
    assert (tmp_path / "logs/metrics.jsonl").read_bytes() == b"1\n2\n"


def test_a_used_handle_pickles(any_folder):
    any_folder.write("a/b", b"1")
    copy = pickle.loads(pickle.dumps(any_folder / "a"))
    assert copy == any_folder / "a" and copy.read("b") == b"1"


def test_a_staged_folder_replaces_the_old_one_whole_or_not_at_all(any_folder):
    any_folder.write("export/actor/stale", b"old")
    with pytest.raises(KeyError), any_folder.staged("export/actor") as stage:
        (stage / "half").write_bytes(b"")
        raise KeyError
    assert (any_folder / "export/actor").names() == ["stale"]
    with any_folder.staged("export/actor") as stage:
        (stage / "inner").mkdir()
        (stage / "inner/weights").write_bytes(b"new")
        assert (any_folder / "export").names() == ["actor"] and any_folder.read("export/actor/stale") == b"old"
    assert (any_folder / "export/actor").names() == ["inner"]
    assert any_folder.read("export/actor/inner/weights") == b"new"


def test_a_failed_write_names_the_place_and_leaves_the_old_content(tmp_path):
    folder = Folder(tmp_path)
    folder.write("file", b"old\n")
    for write in (folder.write, folder.append):
        with pytest.raises(RunFailed, match=f"{tmp_path}/file: .*free some space"), files_limited_to(1000):
            write("file", bytes(2000))
        assert os.listdir(tmp_path) == ["file"] and folder.read("file") == b"old\n"
    with pytest.raises(RunFailed, match=f"cannot write {tmp_path}/file/below"):
        folder.write("file/below", b"")


def test_a_relative_path_keeps_its_meaning_in_another_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Folder("a b") == Folder(f"file://{tmp_path}/a%20b")
    assert str(Folder("a b") / "c") == f"{tmp_path}/a b/c"


@pytest.mark.parametrize("name", ["..", "a/../../b", "/a"])
def test_a_name_cannot_leave_its_folder(tmp_path, name):
    with pytest.raises(RunFailed, match="outside"):
        Folder(tmp_path / "one/two").exists(name)


def test_a_local_folder_imports_nothing_heavy(tmp_path):
    code = (
        "import sys, chatflow.storage.checkpoints, chatflow.storage.lease, chatflow.storage.folder as storage\n"
        "storage.Folder(sys.argv[1]).write('a', b'')\n"
        "assert not {'pyarrow', 'torch', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("s3://key:secret@bucket/run?region=x", "s3://bucket/run?region=x"),
        ("s3://key:se/c@r?et@bucket/run", "s3://bucket/run"),
        ("s3://key:12/34@bucket/run", "s3://bucket/run"),
        ("s3://bucket/run?secret_key=a&scheme=http&session_token=b", "s3://bucket/run?scheme=http"),
        ("abfs://box@account/run?sv=1&sig=secret", "abfs://box@account/run?sv=1"),
        ("hdfs://host:8020/run@2", "hdfs://host:8020/run@2"),
        ("s3://bucket/a:b@c", "s3://bucket/a:b@c"),
        ("runs/a:b@c", "runs/a:b@c"),
    ],
)
def test_credentials_are_left_out_of_a_shown_uri(uri, shown):
    assert without_credentials(uri) == shown


def test_credentials_in_a_uri_are_used_and_never_shown(s3_uri):
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], quote(os.environ["AWS_SECRET_ACCESS_KEY"], safe="")
    right = Folder(s3_uri.replace("://", f"://{key}:{secret}@"))
    right.write("file", b"1")
    assert str(right) == s3_uri and secret not in repr(right / "file")
    for wrong in ("wrong-word", "wrong-word/unescaped", "wrong-word with spaces"):
        folder = Folder(s3_uri.replace("://", f"://{key}:{wrong}@"))
        for act in (lambda at: at.write("file", b"2"), lambda at: at.read("file"), Folder.names):
            with pytest.raises(ChatflowError, match="s3://runs/") as caught:
                act(folder)
            shown = "".join(traceback.format_exception(caught.value))
            assert not isinstance(caught.value, Missing) and "wrong-word" not in shown and key not in shown


def test_an_exclusive_section_loses_no_update(any_folder):
    def increment(_):
        with any_folder.exclusive(patience=60):
            any_folder.write("count", b"%d" % (int(any_folder.read("count")) + 1))

    any_folder.write("count", b"0")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(increment, range(9)))
    assert any_folder.read("count") == b"9" and any_folder.names() == ["count"]


def test_a_turn_that_is_never_given_back_lapses(tmp_path):
    with Folder(tmp_path).exclusive(patience=60):
        (stuck,) = os.listdir(tmp_path)
        with Folder(tmp_path).exclusive(patience=0.05):
            assert stuck not in os.listdir(tmp_path)
