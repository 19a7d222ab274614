"""What S3, Google Cloud Storage and Azure must each do, beyond what any folder does."""

import itertools
import json
import pickle
import random
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest

from chatflow.flow.call import Call, running
from chatflow.job.run_log import run_log
from chatflow.job.signals import stop_requests
from chatflow.records.errors import Refused, RunFailed, Stopped
from chatflow.storage import object_store, outages
from chatflow.storage.folder import Folder, Missing
from chatflow.storage.lease import LEASE_FILE, lease
from tests.stores import AZURE_ACCOUNT, AZURE_KEY, proxied
from tests.waiting import wait_until

PART = 1000


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch):
    monkeypatch.setattr(object_store, "PART_BYTES", PART)
    monkeypatch.setattr(object_store, "_HEAD_BYTES", 10)
    monkeypatch.setattr(outages, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(outages, "_LONGEST_PAUSE", 0.05)


@pytest.fixture
def large(store_uri, monkeypatch):
    """The content of a file of three parts."""
    if store_uri.startswith("s3"):
        monkeypatch.setattr(object_store, "PART_BYTES", 5 << 20)  # the least that S3 takes
    return random.Random(0).randbytes(2 * object_store.PART_BYTES + 100)


@pytest.fixture
def through_proxy(store_uri):
    with proxied(store_uri) as (proxy, uri):
        folder = Folder(uri)
        folder.write("file", b"old")
        yield proxy, folder


def is_part(method, path):
    return method != "DELETE" and bool(re.search(r"partNumber=|comp=block(&|$)|name=.*\.tmp%2F", path))


def first_meet(count, applies):
    """A fault that holds the first `count` requests to which it `applies` until all of them are under way."""
    barrier, seen = threading.Barrier(count), itertools.count()

    def fault(method, path):
        if applies(method, path) and next(seen) < count:
            try:
                barrier.wait(20)
            except threading.BrokenBarrierError:
                return 400

    return fault


def test_a_large_file_travels_in_parts_side_by_side(through_proxy, large):
    proxy, folder = through_proxy
    progress = []
    proxy.fault = first_meet(3, is_part)
    folder.write("file", large, lambda: progress.append(1))
    assert len(progress) == 3 and folder.sizes() == {"file": len(large)}
    with folder.open("file") as file:
        proxy.fault = first_meet(3, lambda *_: True)
        assert file.read() == large
        file.seek(-103, 2)
        assert file.read(50) == large[-103:-53]


def test_gcs_joins_more_parts_than_one_request_takes(gcs_uri):
    with proxied(gcs_uri) as (proxy, uri):
        data = random.Random(1).randbytes(33 * PART + 1)
        Folder(uri).write_blocks("file", [data[:7], b"", data[7:]])
        assert sum(path.endswith("/compose") for _, path, _ in proxy.requests) == 3
    assert Folder(gcs_uri).read("file") == data and Folder(gcs_uri).sizes() == {"file": len(data)}


def test_an_exports_files_go_side_by_side_and_its_config_last(through_proxy, large):
    proxy, folder = through_proxy
    proxy.fault = first_meet(3, lambda method, path: "shard" in path)
    files = {"config.json": b"{}", "shard-1": b"1", "shard-2": b"2", "inner/shard-3": b"", "weights": large}
    with folder.staged("export") as stage:
        (stage / "inner").mkdir()
        for name, data in files.items():
            (stage / name).write_bytes(data)
    assert "config.json" in proxy.requests[-1][1]
    assert {name: folder.read(f"export/{name}") for name in (folder / "export").sizes()} == files


def test_a_reader_sees_the_old_content_or_the_new_at_every_moment_of_a_write(through_proxy, store_uri, large):
    (proxy, folder), reader, seen = through_proxy, Folder(store_uri), set()
    proxy.fault = lambda *_: seen.add((reader.read("file"), *reader.names()))
    folder.write("file", b"new")
    assert seen == {(b"old", "file")}
    folder.write("file", large)
    assert seen - {(large, "file")} == {(b"old", "file"), (b"new", "file")} and reader.read("file") == large


def test_a_write_that_breaks_off_leaves_the_old_content_and_no_parts(store_uri, large):
    def blocks():
        yield large
        raise KeyError

    folder = Folder(store_uri)
    folder.write("file", b"old")
    with pytest.raises(KeyError):
        folder.write_blocks("file", blocks())
    assert folder.read("file") == b"old" and folder.sizes() == {"file": 3}


def test_a_read_never_mixes_two_versions(through_proxy, store_uri, large):
    (proxy, folder), requests = through_proxy, itertools.count()
    folder.write("file", large)
    proxy.fault = lambda *_: Folder(store_uri).write("file", large[::-1]) if next(requests) == 1 else None
    assert folder.read("file") == large[::-1]
    with folder.open("file") as file, pytest.raises(RunFailed, match="replaced while it was being read"):
        folder.write("file", large[1:])
        file.read()


def test_a_listing_finds_folders_without_markers_and_does_not_walk_them(through_proxy, monkeypatch):
    proxy, folder = through_proxy
    folder.write("samples/deep/0", b"1")
    assert folder.names() == ["file", "samples"]
    before = proxy.requests[-1]
    proxy.requests.clear()
    names = [f"{number}" for number in range(5)]
    for name in names:
        folder.write(f"samples/{name}", b"1")
    assert folder.names() == ["file", "samples"] and proxy.requests[len(names) :] == [before]

    monkeypatch.setattr(object_store, "_PAGE_ENTRIES", 2)
    assert (folder / "samples").names() == [*names, "deep"]
    assert (folder / "samples").sizes() == dict.fromkeys([*names, "deep/0"], 1)
    folder.remove("samples")
    assert folder.names() == ["file"] and not folder.exists("samples")


def test_what_pyarrow_wrote_at_the_same_uri_is_read_and_removed(s3_uri):
    from pyarrow.fs import FileSystem

    uri = f"{s3_uri}&allow_bucket_creation=true&allow_delayed_open=true".replace("?", "/a%20b/?")
    files, path = FileSystem.from_uri(uri)
    files.create_dir(f"{path}/tree/empty")
    with files.open_output_stream(f"{path}/tree/file") as stream:
        stream.write(b"1")
    folder = Folder(uri)
    assert (folder / "tree").names() == ["empty", "file"] and folder.sizes() == {"tree/file": 1}
    folder.remove("tree")
    assert folder.names() == []


@pytest.mark.parametrize("fault", [503, "lost"])
def test_every_request_is_repeated_after_a_failure_that_may_pass(through_proxy, large, fault):
    (proxy, folder), failed = through_proxy, set()

    def first_time(method, path):
        if (method, path) not in failed:
            failed.add((method, path))
            return fault

    proxy.fault = first_time
    folder.write("file", folder.read("file") + b" and new")
    folder.write("a/large", large)
    assert folder.read("file") == b"old and new" and folder.read("a/large") == large
    assert folder.sizes() == {"a/large": len(large), "file": 11}
    folder.remove("a")
    assert folder.names() == ["file"] and len(failed) > 10


def test_an_answer_that_breaks_off_is_not_taken_for_the_content(through_proxy):
    (proxy, folder), faults = through_proxy, ["cut", "reset", 500, 429]
    proxy.fault = lambda *_: faults.pop() if faults else None
    assert folder.read("file") == b"old" and not faults
    faults.append("cut")
    assert folder.names() == ["file"] and not faults


def test_a_worker_waits_for_a_store_that_is_down_with_a_warning_and_is_not_hung(through_proxy, caplog, monkeypatch):
    (proxy, folder), progress = through_proxy, threading.Event()
    monkeypatch.setattr(outages, "FIRST_CONTACT_SECONDS", 0)
    monkeypatch.setattr(outages, "_PROGRESS_EVERY_SECONDS", 0.01)
    sent = pickle.dumps(folder)
    object_store._outages.cache_clear()  # as in a new process, to which the store has never answered

    def work():
        with running(Call("save", 1, progress=progress.set)):
            pickle.loads(sent).write("file", b"new")

    proxy.refuse()
    with ThreadPoolExecutor(1) as pool:
        write = pool.submit(work)
        try:
            wait_until(lambda: "is unavailable: the connection failed (Connection refused)" in caplog.text)
            progress.clear()
            assert progress.wait(30)
        finally:
            proxy.listen()
        write.result()
    assert folder.read("file") == b"new" and caplog.text.count("is unavailable") == 1


def test_an_outage_that_lasts_is_waited_for_only_once(store_uri):
    with proxied(f"{store_uri}&retry_limit_seconds=0.2") as (proxy, uri):
        folder, tries = Folder(uri), []
        proxy.fault = lambda *_: tries.append(1) or 503
        with pytest.raises(RunFailed, match=r"cannot write .*/file.*answered 503.*when the store is back"):
            folder.write("file", b"1")
        tries.clear()
        with pytest.raises(RunFailed, match="cannot read") as caught:
            folder.read("file")
        assert len(tries) == 1 and not isinstance(caught.value, Missing)


def test_a_signal_that_stops_at_once_ends_the_wait_of_every_thread(gcs_uri):
    with proxied(f"{gcs_uri}&retry_limit_seconds=30") as (proxy, uri), ThreadPoolExecutor(1) as pool:
        tries = []
        proxy.fault = lambda *_: tries.append(1) or 503
        with pytest.raises(Stopped), stop_requests():
            write = pool.submit(Folder(uri).write, "run.log", b"1")
            wait_until(lambda: tries)
            try:
                signal.raise_signal(signal.SIGINT)
            finally:
                before = len(tries)
                assert "503" in str(write.exception()) and len(tries) <= before + 1
    assert not outages.interrupted.is_set()


def test_the_log_of_a_job_that_was_stopped_at_once_does_not_wait_for_the_store(gcs_uri):
    with proxied(f"{gcs_uri}&retry_limit_seconds=3") as (proxy, uri):
        folder, tries = Folder(uri), []
        with pytest.raises(Stopped), run_log() as log, stop_requests(), lease(folder) as held:
            log.open(folder, held)
            proxy.fault = lambda _, path: tries.append(path) or 503
            signal.raise_signal(signal.SIGINT)
    # One request each: to write the last entry, to try that again as the log closes, and to join its parts.
    assert 1 <= sum("run.log" in path for path in tries) <= 3 and not outages.interrupted.is_set()


def test_an_address_that_never_answers_is_soon_given_up(store_uri, monkeypatch):
    monkeypatch.setattr(outages, "FIRST_CONTACT_SECONDS", 0.05)
    with proxied(store_uri) as (_, uri):
        pass
    with pytest.raises(RunFailed, match=r"cannot list .*Connection refused.*check the address"):
        Folder(uri).names()


def test_a_denial_and_a_missing_bucket_are_not_repeated(store_uri, caplog):
    with proxied(store_uri) as (proxy, uri):
        nowhere, denied = Folder(uri.replace("runs/", "nowhere/")), []
        for act in (Folder.names, lambda at: at.read("file"), lambda at: at.exists("file")):
            with pytest.raises(RunFailed, match=r"answered 404.*the bucket") as caught:
                act(nowhere)
            assert not isinstance(caught.value, Missing)
        proxy.fault = lambda *_: denied.append(1) or 403
        with pytest.raises(RunFailed, match=r"answered 403.*the credentials"):
            Folder(uri).write("file", b"1")
    assert len(denied) == 1 and "unavailable" not in caplog.text


def test_gcs_waits_for_a_token_and_not_for_credentials_that_are_refused(gcs_uri, monkeypatch):
    import google.auth
    from google.auth.credentials import Credentials
    from google.auth.exceptions import RefreshError, TransportError

    class MadeUp(Credentials):
        def refresh(self, request):
            if errors:
                raise errors.pop()
            self.token = "made-up"

    monkeypatch.setattr(google.auth, "default", lambda scopes: (MadeUp(), None))
    folder = Folder(gcs_uri.replace("anonymous@", ""))
    errors = [TransportError("reset"), RefreshError("busy", retryable=True), RefreshError("invalid_grant")]
    with pytest.raises(RunFailed, match=r"the credentials were refused \(invalid_grant"):
        folder.names()
    assert len(errors) == 2
    assert folder.names() == [] and not errors


def test_azure_takes_a_key_or_a_signature_and_shows_neither(azure_uri, monkeypatch):
    from azure.storage.blob import generate_container_sas

    expiry = datetime.now(UTC) + timedelta(hours=1)
    signature = generate_container_sas(AZURE_ACCOUNT, "runs", AZURE_KEY, permission="rwdl", expiry=expiry)
    wrong = "d3Jvbmcgd29yZA=="
    monkeypatch.setenv("AZURE_STORAGE_KEY", wrong)
    Folder(f"{azure_uri}&{signature}").write("file", b"1")
    assert Folder(azure_uri.replace("@", f":{quote(AZURE_KEY, safe='')}@")).read("file") == b"1"
    for uri in (
        azure_uri,
        azure_uri.replace("@", f":{wrong}@"),
        f"{azure_uri}&{signature}".replace("sig=", f"sig={wrong}"),
    ):
        with pytest.raises(RunFailed, match=r"answered 403.*the credentials") as caught:
            Folder(uri).read("file")
        assert wrong[:-2] not in str(caught.value)
    monkeypatch.delenv("AZURE_STORAGE_KEY")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", signature)
    assert Folder(azure_uri).names() == ["file"]


@pytest.mark.parametrize(
    "uri",
    [
        "abfs://account.blob.core.windows.net/box/a/b",
        "abfss://box@account.dfs.core.windows.net/a/b",
        "abfs://account@box/a/b/",
    ],
)
def test_azures_forms_of_uri_name_the_same_folder(uri):
    from chatflow.storage.buckets.azure import _locate
    from chatflow.storage.buckets.base import Address

    assert _locate(Address.parse(uri)) == ("account", ".blob.core.windows.net", "box/a/b")


@pytest.mark.parametrize("scheme", ["hdfs", "https", "s3a", "mock", "hf", "fsspec+memory"])
def test_another_scheme_is_refused_by_name(scheme):
    with pytest.raises(Refused, match=re.escape(f"does not support {scheme}://; give s3://, gs:// or abfs://")):
        Folder(f"{scheme}://127.0.0.1:1/run")


@pytest.mark.parametrize("option", ["retry_limit_second=1", "retry_limit_seconds=nan"])
def test_a_wrong_option_is_refused(store_uri, option):
    with pytest.raises(Refused, match="retry_limit_seconds"):
        Folder(f"{store_uri}&{option}").names()


@pytest.mark.parametrize("failing", ["every request", "writes"])
def test_a_lease_outlasts_an_outage_while_a_rival_waits_for_it(s3_uri, failing):
    def rival():
        with lease(Folder(uri), 0.9):
            pass

    def holder_and_rival_fail(method, path):
        if method != "GET" or failing == "every request":
            return 503

    with proxied(s3_uri) as (proxy, uri), ThreadPoolExecutor(1) as pool, lease(folder := Folder(uri), 0.9) as held:
        with held._renewing:  # the rival reads the last heartbeat before the outage
            proxy.requests.clear()
            attempt = pool.submit(rival)
            wait_until(lambda: proxy.requests)
            proxy.fault = holder_and_rival_fail
        time.sleep(2.1 if failing == "every request" else 1.0)
        proxy.fault = lambda *_: None
        folder.write("file", b"1")
        with pytest.raises(Refused, match="in use by"):
            attempt.result()
        held.check()


@pytest.mark.parametrize("writer", ["driver", "worker"])
def test_a_job_that_was_cut_off_and_succeeded_changes_nothing_when_it_is_back(store_uri, writer):
    direct = Folder(store_uri)
    with proxied(store_uri) as (proxy, uri), ThreadPoolExecutor(1) as pool, lease(folder := Folder(uri), 0.3):
        cut_off = folder / "logs" if writer == "driver" else pickle.loads(pickle.dumps(folder / "logs"))
        cut_off.write("file", b"first")
        proxy.fault = lambda method, path: None if method == "GET" else "reset"
        write = pool.submit(cut_off.write, "file", b"late")
        try:
            with lease(direct, 0.3) as successor:
                direct.write("logs/file", b"successor")
                proxy.fault = lambda *_: None
                with pytest.raises(RunFailed, match="lost its lease"):
                    write.result()
                assert json.loads(direct.read(LEASE_FILE))["id"] == successor._me["id"]
        finally:
            proxy.fault = lambda *_: None
    assert direct.read("logs/file") == b"successor"


def test_a_lease_whose_write_got_no_answer_is_still_won(s3_uri):
    with proxied(s3_uri) as (proxy, uri):
        writes = itertools.count()
        proxy.fault = lambda method, path: (
            "lost" if method == "PUT" and LEASE_FILE in path and not next(writes) else None
        )
        with lease(Folder(uri), 3000):
            assert json.loads(Folder(s3_uri).read(LEASE_FILE))["beat"] == 1
