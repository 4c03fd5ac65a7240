import json

import pytest

from spacebox import InvalidRequestError
from spacebox.client.policy import policies
from spacebox.client.transport.io import run_sync
from spacebox.model.network.policy import NetworkPolicy

REFERENCE = "00000000-0000-0000-0000-000000000000"
UNTIDY = """
TLS-Interception = " On"
[Egress]
Default_Action = "DENY "
Allow = [" *.Example.com. ", "get HTTPS://Example.org/Docs", {Domain = "https://Example.net/"}]
deny = "Admin.example.com."
"""


def enforced(file):
    return NetworkPolicy.model_validate(
        run_sync(policies.build(None, file, (), (), None))
    ).as_json()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_a_policy_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "policy").write_text(UNTIDY, encoding, newline=newline)
    docs = {"domain": "example.org", "ports": [443], "methods": ["GET"], "path_prefix": "/Docs"}
    assert enforced(tmp_path / "policy") == {
        "version": "v1",
        "tls_interception": "on",
        "egress": {
            "default_action": "deny",
            "allow": [{"wildcard_domain": "*.example.com"}, docs, {"domain": "example.net"}],
            "deny": [{"domain": "admin.example.com"}],
        },
    }


def test_header_names_and_prefixes_are_not_tidied_away(tmp_path):
    part = {"credential_reference_id": REFERENCE}
    binding = {"header_name": "authorization", "value_prefix": "Bearer ", **part}
    rule = {"rule_id": "Rule-1", "destination": {"exact_host": "example.com", "port": 443}}
    rules = {
        "network_credential_rules": [rule | {"credential_header_bindings": [binding]}],
        "header_rules": [{"host": "example.com", "headers": {"x-api-key": [part]}}],
    }
    (tmp_path / "policy").write_text(json.dumps(rules))
    assert enforced(tmp_path / "policy").items() >= rules.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[egress]\n# alow\nAlow = ["a"]', r"policy: egress.alow: .*did you mean allow\?"),
        ('\nallow = ["example.com"]', r"policy: allow: it belongs in \[egress\]"),
        (
            '[egress]\ntls_interception = "on"',
            "policy: egress.tls_interception: .* at the top",
        ),
        ('[egress]\ndeny = ["a"]\nDeny = ["b"]', "policy: egress.Deny: it is given twice"),
        ('[egress]\nallow = ["*",\n "a.com",\n "a.com, b.com"]', r"policy: egress.allow\[2\]: "),
        ('[egress]\nallow = ["a..com"]\ndeny = ["a..com"]', r"policy: egress.allow\[0\]"),
        ('[egress]\nallow = ["a.com.."]\n', r"policy: egress.allow\[0\].* must be a host name"),
        ("[egress]\n\ndeny = [443]", r"policy: egress.deny\[0\]: it must be a destination"),
        ('egress = "open"', "policy: egress: it must be a table"),
        ("[egress]\nallow = [example.com]", "line 2"),
        (
            '[[egress.deny]]\ndomain = "a.com"\n[[egress.deny]]\ndomain = "https://a.com/admin"',
            r"policy: egress.deny\[1\].domain: .* no scheme, port or path",
        ),
        ('{"egress": {"allow": [\n{"ip": "192.0.2.1"},\n{"ip": "a"}]}}', r"policy: .*\[1\].ip"),
        ('{"egress": {"deny": [],\n"deny": []}}', "the same key twice: 'deny'"),
    ],
)
def test_a_mistake_has_its_key_named(tmp_path, text, message):
    (tmp_path / "policy").write_text(text, newline="\r\n")
    with pytest.raises(InvalidRequestError, match=message):
        policies.read(tmp_path / "policy")
