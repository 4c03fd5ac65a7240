"""`spacebox bench`, against a real server."""

import json


def test_it_measures_each_work_says_what_ran_and_leaves_nothing(server):
    before = {each.id for each in server.sandboxes()}
    report = json.loads(server.cli("bench", "--rounds", "2", "--mib", "1", "--json").stdout)
    assert report["accelerator"] in ("kvm", "tcg")
    samples = {each["name"]: each["samples"] for each in report["results"]}
    assert {name: len(each) for name, each in samples.items()} == {
        "Create, until it runs": 2,
        "Create and a first command": 2,
        "A later command": 20,
        "Suspend": 2,
        "Wake and a first command": 2,
        "Upload, 1 MiB": 3,
        "Download, 1 MiB": 3,
        "A command's output, 1 MiB": 3,
    }
    assert all(0 < each["median"] <= max(each["samples"]) for each in report["results"])
    assert {each.id for each in server.sandboxes()} == before
