"""A pull that never ends, for the tests of one server and of a cluster."""

from tests.support.home import WAIT


def address_of(listener):
    return f"127.0.0.1:{listener.getsockname()[1]}"


def delete_during_a_pull(home, silent):
    """`silent` is a listening socket that answers nothing. Returns the create's operation."""
    with home.http() as api:
        box = api.post("/v1/sandboxes", json={"image": f"{address_of(silent)}/app"}).json()
        with silent.accept()[0]:
            api.delete(f"/v1/sandboxes/{box['sandbox_id']}").raise_for_status()
            return api.get(f"/v1/operations/{box['operation_id']}", headers=WAIT)
