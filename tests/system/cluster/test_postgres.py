"""What PostgreSQL adds to the store: other servers, and a database that can go away."""

import asyncio
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from secrets import token_hex

import psycopg
import pytest
import sqlalchemy as sa

from spacebox.model.errors import HostError, InvalidRequestError, UnavailableError
from spacebox.store.backends import postgres_engine, postgres_notifications
from spacebox.store.connect import open_database
from spacebox.store.database import after_commit
from spacebox.store.queries import sessions
from spacebox.store.tables import leases
from tests.support.cluster.services import Postgres

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with closing(Postgres(tmp_path_factory.mktemp("postgres"))) as service:
        yield service.start()


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.fixture
def one(url):
    with open_database(url) as database:
        yield database


@pytest.fixture
def other(url):
    with open_database(url) as database:
        yield database


def count(tx):
    return tx.scalar(sa.select(sa.func.count()).select_from(leases))


def add(tx, name):
    tx.execute(leases.insert(), {"name": name, "holder": "h", "expires_at": 0})


def backend(tx):
    return tx.scalar(sa.text("SELECT pg_backend_pid()"))


def cut_off(tx, url):
    pid = backend(tx)
    with psycopg.connect(url) as admin:
        admin.execute("SELECT pg_terminate_backend(%s, 10000)", [pid])


def test_servers_that_start_together_migrate_once(url):
    def start(_):
        with open_database(url) as database:
            return database.shared, asyncio.run(database.read(count))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(start, range(4))) == [(True, 0)] * 4


def test_each_kind_of_transaction_has_its_isolation(one):
    def settings(tx):
        names = "transaction_isolation", "transaction_read_only", "synchronous_commit"
        return [tx.scalar(sa.select(sa.func.current_setting(name))) for name in names]

    for _ in range(5):  # Until its statements are prepared.
        assert asyncio.run(one.read(settings)) == ["repeatable read", "on", "on"]
        assert asyncio.run(one.write_unsynced(settings)) == ["serializable", "off", "on"]


def test_racing_servers_never_pass_a_limit(one, other):
    called = []

    def take(tx):
        if count(tx) < 60:
            add(tx, name := token_hex())
            after_commit(tx, lambda: called.append(name))

    async def main():
        await asyncio.gather(*(each.write(take) for each in [one, other] * 50))
        return await one.read(count)

    assert asyncio.run(main()) == len(called) == 60


def test_a_deadlock_is_tried_again(one, other):
    both, attempts = threading.Barrier(2), []

    def change(tx, first, second):
        attempts.append(first)
        tx.execute(leases.update().filter_by(name=first).values(holder=first))
        if attempts.count(first) == 1:
            both.wait()
        tx.execute(leases.update().filter_by(name=second).values(holder=first))

    async def main():
        await asyncio.gather(one.write(add, "a"), one.write(add, "b"))
        await asyncio.gather(one.write(change, "a", "b"), other.write(change, "b", "a"))

    asyncio.run(main())
    assert len(attempts) > 2


def test_a_true_duplicate_is_not_tried_for_ever(one):
    asyncio.run(one.write(add, "a"))
    with pytest.raises(sa.exc.IntegrityError):
        asyncio.run(one.write(add, "a"))
    assert asyncio.run(one.write(count)) == 1


def test_a_swallowed_error_is_not_taken_for_a_commit(one):
    def careless(tx):
        add(tx, "a")
        with suppress(sa.exc.IntegrityError):
            add(tx, "a")

    with pytest.raises(RuntimeError, match="carried on"):
        asyncio.run(one.write(careless))


def test_big_values(one):
    with pytest.raises(InvalidRequestError):
        asyncio.run(one.write(add, token_hex(10_000)))
    asyncio.run(one.write(sessions.prune, 0, [str(each) for each in range(100_000)]))


def test_a_connection_lost_before_the_commit_is_replaced_once(one, url):
    called = []

    def change(tx, cuts):
        after_commit(tx, lambda: called.append(True))
        if cuts:
            cuts.pop()
            cut_off(tx, url)
        add(tx, token_hex())

    asyncio.run(one.write(change, [1]))
    with pytest.raises(UnavailableError):
        asyncio.run(one.write(change, [1, 2]))
    assert asyncio.run(one.read(count)) == len(called) == 1


def test_a_commit_with_no_answer_is_not_repeated(one, url):
    attempts = []
    with pytest.raises(UnavailableError):
        asyncio.run(one.write(lambda tx: attempts.append(cut_off(tx, url))))
    assert len(attempts) == 1


def test_a_crash_loses_no_write_and_a_listener_hears_of_the_gap(postgres, one, other):
    async def main():
        async with aclosing(other.listen()) as heard:
            assert await anext(heard) is None
            await one.write_unsynced(add, "a")
            await one.read(count)
            postgres.stop()
            try:
                for attempt in (one.read(count), one.write(add, "b"), one.notify(["lost"])):
                    with pytest.raises(UnavailableError) as failure:
                        await attempt
                    assert postgres.password not in failure.value.message
            finally:
                postgres.start()
            assert await anext(heard) is None
            await one.notify(["back"])
            assert await anext(heard) == ["back"]
            assert await one.read(count) == await other.write(count) == 1

    asyncio.run(main())


def test_a_frozen_server_fails_a_whole_queue_soon(postgres, one, monkeypatch):
    monkeypatch.setattr(postgres_engine, "ANSWER_SECONDS", 0.5)
    monkeypatch.setattr(postgres_notifications, "QUIET_SECONDS", 0.2)

    async def main():
        async with aclosing(one.listen()) as heard:
            await asyncio.gather(anext(heard), one.write(count))
            again = asyncio.ensure_future(anext(heard))
            postgres.signal(signal.SIGSTOP)
            try:
                began, queue = time.monotonic(), [one.write(count) for _ in range(20)]
                outcomes = await asyncio.gather(*queue, return_exceptions=True)
            finally:
                postgres.signal(signal.SIGCONT)
            assert time.monotonic() - began < 15
            assert all(isinstance(each, UnavailableError) for each in outcomes)
            assert (await again, await one.write(count)) == (None, 0)

    asyncio.run(main())


def test_the_time_limit_is_for_each_statement(one, monkeypatch):
    def slow(tx):
        for _ in range(6):
            tx.execute(sa.text("SELECT pg_sleep(0.4)"))
        return backend(tx)

    monkeypatch.setattr(postgres_engine, "ANSWER_SECONDS", 1.5)
    reader, writer = asyncio.run(one.read(backend)), asyncio.run(one.write(backend))
    assert asyncio.run(one.write(slow)) == writer
    assert asyncio.run(one.read(backend)) == reader  # It was idle for longer than the limit.


def test_a_commit_to_a_frozen_server_fails_and_is_not_repeated(postgres, one, monkeypatch):
    def change(tx):
        add(tx, "a")
        attempts.append(postgres.signal(signal.SIGSTOP))

    attempts = []
    monkeypatch.setattr(postgres_engine, "ANSWER_SECONDS", 1)
    try:
        with pytest.raises(UnavailableError, match="no answer"):
            asyncio.run(one.write(change))
    finally:
        postgres.signal(signal.SIGCONT)
    assert len(attempts) == 1


def test_a_writer_leaves_a_server_that_became_read_only(one):
    asyncio.run(one.write(lambda tx: tx.execute(sa.text("SET default_transaction_read_only = on"))))
    asyncio.run(one.write(add, "a"))
    assert asyncio.run(one.read(count)) == 1


def test_closing_ends_every_watchdog(url):
    before = set(threading.enumerate())
    with open_database(url) as database:
        asyncio.run(database.read(count))
        with pytest.raises(UnavailableError):
            asyncio.run(database.write(cut_off, url))
        asyncio.run(database.write(count))
        started = set(threading.enumerate()) - before
    assert "database-watchdog" in {thread.name for thread in started}
    for thread in started:
        thread.join(5)
        assert not thread.is_alive()


def test_words_reach_the_others_alone_however_many(one, other):
    words = [token_hex(20) for _ in range(2000)]

    async def main():
        async with aclosing(one.listen()) as own, aclosing(other.listen()) as theirs:
            assert [await anext(own), await anext(theirs)] == [None, None]
            await one.notify(words)
            heard = []
            while len(heard) < len(words):
                heard += await anext(theirs)
            assert heard == words
            await other.notify(["reply"])
            assert await anext(own) == ["reply"]

    asyncio.run(main())


@pytest.mark.parametrize("password", ["hunter%zz", "x@hunter", "hunter/2", "12/hunter", "hunter"])
def test_no_error_shows_the_password(postgres, url, password):
    wrong = url.replace(postgres.password, password)
    with pytest.raises((HostError, UnavailableError)) as failure, open_database(wrong):
        pass
    assert "hunter" not in failure.value.message
    assert failure.value.__cause__ is None


def test_a_server_that_never_answers_is_unavailable():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgres://user@127.0.0.1:{silent.getsockname()[1]}/db?connect_timeout=2"
        with pytest.raises(UnavailableError, match="timeout"), open_database(url):
            pass
