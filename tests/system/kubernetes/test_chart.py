"""The chart as a real API server reads it. No pod starts."""

import json

import pytest

from spacebox.config.loader import read_settings
from tests.support.home import REPOSITORY

pytestmark = pytest.mark.cluster

DEPLOY = REPOSITORY / "deploy"
CHART = DEPLOY / "helm/spacebox"
REQUIRED = ("--set=image.repository=spacebox", "--set=storage.url=s3://bucket/prefix")
VALUES = {
    "default": REQUIRED,
    "kind": ("--values", DEPLOY / "kind/values.yaml"),
    "eks": ("--values", DEPLOY / "eks/values.yaml"),
}
DRY_RUN = ("create", "--dry-run=server", "--validate=strict", "--warnings-as-errors")

each_values = pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)


def accepted(cluster, *options, release="spacebox"):
    """The chart's objects by kind and component, with the API server's defaults filled in."""
    rest = cluster.kubectl(
        *DRY_RUN,
        *("--output=json", "--filename=-"),
        input=cluster.helm("template", release, CHART, *options),
    )
    found = {}
    while rest := rest.lstrip():
        item, end = json.JSONDecoder().raw_decode(rest)
        found[item["kind"], item["metadata"]["labels"]["app.kubernetes.io/component"]] = item
        rest = rest[end:]
    return found


def pods(objects):
    return {
        role: item["spec"]["template"]["spec"]
        for (kind, role), item in objects.items()
        if kind in ("Deployment", "DaemonSet", "Job")
    }


def variables(pod):
    return {each["name"]: each.get("value", "elsewhere") for each in pod["containers"][0]["env"]}


@each_values
def test_the_chart_lints_and_the_api_server_accepts_it(cluster, values):
    cluster.helm("lint", "--strict", CHART, *values)
    assert set(accepted(cluster, *values)) == {
        *((kind, "api") for kind in ("Deployment", "Service", "PodDisruptionBudget")),
        *((kind, role) for kind in ("NetworkPolicy", "ServiceAccount") for role in ("api", "node")),
        ("DaemonSet", "node"),
        ("Job", "migration"),
    }


def test_the_api_server_accepts_the_services_for_kind(cluster):
    cluster.kubectl(*DRY_RUN, "--filename", DEPLOY / "kind/services.yaml")


@each_values
def test_each_pod_gets_only_its_own_secrets_and_no_token(cluster, values):
    found = pods(accepted(cluster, *values))
    keys = ("database-url", "secret-key", "cluster-key")
    held = {role: [k for k in keys if f'"{k}"' in json.dumps(pod)] for role, pod in found.items()}
    assert held == {"api": list(keys), "node": ["cluster-key"], "migration": ["database-url"]}
    assert not any(pod["automountServiceAccountToken"] for pod in found.values())


def test_all_but_the_node_meets_the_restricted_pod_security_standard(cluster):
    cluster.kubectl("create", "namespace", "strict")
    cluster.kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/warn=restricted")

    def check(template):
        only = f"--show-only=templates/{template}.yaml"
        text = cluster.helm("template", "spacebox", CHART, *VALUES["eks"], only)
        cluster.kubectl(*DRY_RUN, "--namespace=strict", "--filename=-", input=text)

    check("api")
    check("migration")
    with pytest.raises(AssertionError, match="violate PodSecurity"):
        check("node")


def test_settings_of_every_type_reach_both_roles(cluster, tmp_path):
    chosen = {
        "jail_uid_base": 1_900_000_000,
        "memory_overcommit": 1.5,
        "preview_https": True,
        "preview_domain": "example.com",
        "private_registries": ["example.com:5000"],
    }
    found = pods(accepted(cluster, *REQUIRED, f"--set-json=settings={json.dumps(chosen)}"))
    for role in ("api", "node"):
        settings = read_settings(tmp_path / "none", variables(found[role]), {"role": role})
        assert {name: getattr(settings, name) for name in chosen} == chosen


def test_a_node_asks_for_the_memory_that_it_offers(cluster):
    options = (*REQUIRED, "--set-json=node.capacityMemoryMiB=1046528")
    node = pods(accepted(cluster, *options))["node"]
    assert variables(node)["SPACEBOX_CAPACITY_MEMORY_MIB"] == "1046528"
    assert node["containers"][0]["resources"] == {"requests": {"cpu": "500m", "memory": "1Ti"}}


def test_the_longest_name_and_every_optional_value_are_accepted(cluster):
    role = {
        "env": [{"name": "EXTRA", "value": "1"}],
        "volumes": [{"name": "extra", "emptyDir": {}}],
        "volumeMounts": [{"name": "extra", "mountPath": "/extra"}],
        "maxUnavailable": "10%",
    }
    values = {
        "image": {"digest": f"sha256:{'0' * 64}", "pullSecrets": ["pull"]},
        "api": role,
        "node": role,
        "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
    }
    options = (*VALUES["eks"], f"--set-json={json.dumps(values)}")
    found = pods(accepted(cluster, *options, release="a" * 53))
    assert variables(found["api"])["EXTRA"] == variables(found["node"])["EXTRA"] == "1"
    assert found["migration"]["containers"][0]["image"].endswith(f"/spacebox@sha256:{'0' * 64}")


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("storage.url=", "set storage.url"),
        ("image.repository=", "set image.repository"),
        ("storage.url=bucket", "does not match pattern"),
        ("api.replica=3", "'replica' not allowed"),
        ("node.capacityMemoryMiB=8Gi", "want integer"),
        ("settings.database_url=postgresql://example", "settings/database_url"),
    ],
)
def test_a_wrong_value_is_refused_by_name(cluster, value, complaint):
    with pytest.raises(AssertionError) as refusal:
        cluster.helm("template", CHART, *REQUIRED, f"--set={value}")
    assert complaint in str(refusal.value).partition("\n")[2]


def test_only_a_scraper_that_is_named_reaches_a_node_s_http_port(cluster):
    def callers(*options):
        rules = accepted(cluster, *REQUIRED, *options)["NetworkPolicy", "node"]["spec"]["ingress"]
        return [rule["from"] for rule in rules if rule["ports"][0]["port"] == 8080]

    peers = [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]
    assert callers() == []
    assert callers(f"--set-json=networkPolicy.scrapers={json.dumps(peers)}") == [peers]
