import multiprocessing
import os
import shutil
import signal
import subprocess
from itertools import count

import pytest
import redis

from evalray._util.urls import RedisUrl, shown
from evalray.blocklist import Blocklist, add_documents, build_blocklist, remove_documents
from evalray.blocklist.cache import open_store
from evalray.blocklist.restore import verified_version
from evalray.blocklist.stores import Unavailable, Unreachable
from evalray.errors import InputError
from tests.redis_server import RedisServer, free_port


def test_files_are_kept_in_chunks(redis_server, numbers, documents, monkeypatch):
    monkeypatch.setattr("evalray.blocklist.redis_store.CHUNK_BYTES", 256)
    built = build_blocklist(redis_server.url, documents("1 2 3 4 5"), numbers, 3)
    client = redis_server.client
    files = client.keys("*:file:*")
    assert {len(chunk) <= 256 for key in files for chunk in client.hvals(key)} == {True}
    assert {client.ttl(key) for key in client.scan_iter()} == {-1}
    assert (len(files), client.dbsize()) == (4, 6)
    assert built.filter.contains([3, 4, 5])


def test_blocklists_share_a_server_by_name(redis_server, numbers, documents):
    redis_server.client.set("someone else's", 1)
    urls = [redis_server.url, f"{redis_server.url}?name=news", f"{redis_server.url[:-1]}1"]
    for url in urls:
        build_blocklist(url, documents("1 2 3"), numbers, 3)
    remove_documents(urls[1], ["0"])
    build_blocklist(urls[2], documents("4 5 6"), numbers, 3, overwrite=True)
    found = [verified_version(open_store(url)).filter.contains([1, 2, 3]) for url in urls]
    assert found == [True, False, False]
    assert redis_server.client.get("someone else's") == b"1"
    with pytest.raises(InputError, match=r"no blocklist at .*name=nwes"):
        Blocklist.open(f"{redis_server.url}?name=nwes")


def test_a_writer_killed_at_any_step_leaves_the_old_or_the_new(redis_server, numbers, documents):
    def add_until(step, url):
        steps, send = count(), redis.connection.Connection.send_packed_command

        def fatal(connection, command, *args, **kwargs):
            whole = b"".join(map(bytes, command))
            if b"MULTI" in whole and next(steps) == step:
                send(connection, [whole[:-8]])
                os.kill(os.getpid(), signal.SIGKILL)
            return send(connection, command, *args, **kwargs)

        redis.connection.Connection.send_packed_command = fatal
        add_documents(url, documents("31337 11 12"), numbers)

    url, client = redis_server.url, redis_server.client
    build_blocklist(url, documents("1 2 3"), numbers, 3)
    add_documents(url, documents("1 2 3"), numbers)
    for step in count():
        child = multiprocessing.get_context("fork").Process(target=add_until, args=(step, url))
        child.start()
        child.join()
        left = verified_version(open_store(url))
        assert left.filter.contains([1, 2, 3])
        assert left.filter.contains([31337, 11, 12]) == (child.exitcode == 0)
        if child.exitcode == 0:
            break
    assert step == 5
    assert {client.ttl(key) > 0 for key in client.keys("*:draft:*")} == {True}
    remove_documents(url, texts=["31337 11 12"])
    assert not client.keys("*:draft:*")


@pytest.mark.parametrize("kind", ["filter", "segment", "text", "ids"])
@pytest.mark.parametrize("harm", ["evicted", "damaged"])
def test_a_lost_part_is_noticed(redis_server, numbers, documents, cache, kind, harm):
    url, client = redis_server.url, redis_server.client
    build_blocklist(url, documents("1 2 3"), numbers, 3)
    (key,) = client.keys(f"*.{kind}")
    if harm == "evicted":
        client.delete(key)
    else:
        client.hset(key, 0, client.hget(key, 0)[:-1] + b"\1")
    # The copy in the cache must not vouch for the store.
    with pytest.raises(Unavailable, match="lost or damaged"):
        verified_version(open_store(url))
    shutil.rmtree(cache)
    with pytest.raises(Unavailable, match="lost or damaged"):
        Blocklist.open(url)


def test_a_full_server_refuses_and_keeps_the_old(redis_server, numbers, documents):
    build_blocklist(redis_server.url, documents("1 2 3"), numbers, 3)
    redis_server.client.config_set("maxmemory", 1)
    with pytest.raises(Unavailable, match="maxmemory") as caught:
        add_documents(redis_server.url, documents("31337 5 6"), numbers)
    assert len(str(caught.value)) < 200
    assert verified_version(open_store(redis_server.url)).index.documents == 1


def test_a_damaged_copy_is_fetched_again(redis_server, numbers, documents, cache):
    build_blocklist(redis_server.url, documents("1 2 3"), numbers, 3)
    (copy,) = cache.rglob("*.filter")
    copy.write_bytes(copy.read_bytes()[:-200] + b"\1" * 200)
    assert Blocklist.open(redis_server.url).filter.contains([1, 2, 3])


def test_passwords_and_tls(tmp_path, numbers, documents, cache, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    request = (
        "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    )
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    with RedisServer(tmp_path, *tls, "--tls-auth-clients", "no", "--requirepass", "hunter/2"):
        place = f"127.0.0.1:{port}?ssl_ca_certs={certificate}"
        built = build_blocklist(f"rediss://:hunter%2F2@{place}", documents("1 2 3"), numbers, 3)
        assert built.filter.path == f"rediss://127.0.0.1:{port}/0"
        for url, message in [
            (f"rediss://:hunter3@{place}", "password"),
            (f"rediss://{place}", "password"),
            (f"rediss://:hunter%2F2@127.0.0.1:{port}", "certificate"),
        ]:
            with pytest.raises(Unreachable, match=message) as caught:
                Blocklist.open(url)
            assert "hunter" not in str(caught.value)
        monkeypatch.setenv("EVALRAY_REDIS_PASSWORD", "hunter/2")
        assert Blocklist.open(f"rediss://{place}").filter.contains([1, 2, 3])
    files = [file for file in cache.rglob("*") if file.is_file()]
    assert not any(b"hunter" in bytes(file) + file.read_bytes() for file in files)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter/2@host",
        "redis://user:hunter?2@host",
        "redis://hunter:12?2@host",
        "redis://hunter:12/2@host",
        "redis://:hunter#2@host",
        "redis://:[hunter@host",
        "redis://host?passwd=hunter",
        "redis://host:hunter",
        "redis:/:hunter@host",
        "redis::hunter@host",
        "reddis://:hunter@host",
        ":hunter@host:6379",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(InputError) as caught:
        RedisUrl(url)
    assert "hunter" not in str(caught.value) + shown(url)


def test_a_url_is_shown_without_its_secrets():
    assert shown("redis://me:a@b@[::1]/2?name=news&password=c") == "redis://[::1]:6379/2?name=news"
    assert shown("lists/news.bloom") == "lists/news.bloom"
