import pytest

from spacebox.config.settings import Settings
from spacebox.server import notices


@pytest.mark.parametrize(
    ("given", "warned"),
    [
        ({}, False),
        ({"listen": "127.0.0.2:1"}, False),
        ({"listen": "0.0.0.0:1"}, True),
        ({"listen": "[::]:1", "role": "api"}, True),
        ({"listen": "0.0.0.0:1", "role": "node"}, False),
        ({"listen": "0.0.0.0:1", "tls_cert_file": "cert.pem"}, False),
    ],
)
def test_plain_http_is_warned_of_where_keys_would_cross_a_network(given, warned):
    assert bool(notices.of_listener(Settings().model_copy(update=given))) is warned
