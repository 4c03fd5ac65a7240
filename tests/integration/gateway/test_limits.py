"""A guest's requests at and past the gateway's limits."""

from contextlib import suppress

from tests.support.lab.world import ALLOWED

URL = f"http://{ALLOWED}"


def test_a_request_may_have_256_headers_beside_its_host(lab, guest):
    def status(count):
        return guest.get(URL, **{f"h{n}": n for n in range(count)}).status

    guest.allow(ALLOWED)
    assert [status(256), status(257), len(lab.a.requests)] == [200, 400, 1]


def test_a_head_past_the_limit_is_not_passed_on(lab, guest):
    guest.allow(ALLOWED)
    assert guest.get(URL, large="x" * 63 * 1024).status == 200
    for size in (64 * 1024, 400_000):
        with suppress(OSError):  # The gateway may hang up before the guest has sent it all.
            assert guest.get(URL, large="x" * size).status == 400
    assert len(lab.a.requests) == 1


def test_a_path_is_ascii_and_short_where_a_rule_looks_at_it(guest):
    longest = "/v1/".ljust(8192, "x")
    guest.allow(f"{URL}/v1")
    assert guest.get(URL + longest).status == 200
    assert guest.get(f"{URL}{longest}x").denial == "ambiguous_path"
    guest.allow(ALLOWED)
    assert guest.get(f"{URL}{longest}x").status == 200
    assert guest.get(f"{URL}/\xe9").status == 400
