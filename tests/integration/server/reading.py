"""What an operator sees of a server: its metrics, its log and its trail."""

import json

import httpx
from prometheus_client.parser import text_string_to_metric_families

AUDIT = "/admin/api/v1/audit"


class Metrics:
    def __init__(self, url, token):
        self.text = scrape(url, token).raise_for_status().text
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        own = (each for each in self.samples if each.name == f"spacebox_{name}")
        return sum(each.value for each in own if labels.items() <= each.labels.items())


def metrics(server):
    return Metrics(server.url, server.token)


def scrape(url, token=None):
    headers = {"authorization": f"Bearer {token}"} if token else {}
    return httpx.get(f"{url}/metrics", headers=headers, trust_env=False, timeout=30)


def logged(server, **fields):
    """Every whole line must be JSON."""
    lines = map(json.loads, server.log.split("\n")[:-1])
    return [each for each in lines if fields.items() <= each.items()]


def trail(api, path=AUDIT, **filters):
    """The oldest first."""
    events, query = [], filters
    while True:
        page = api.get(path, params=query).raise_for_status().json()
        events += page["data"]
        if not page["next_cursor"]:
            return events[::-1]
        query = filters | {"cursor": page["next_cursor"]}


def actions(events):
    return [each["action"] for each in events]
