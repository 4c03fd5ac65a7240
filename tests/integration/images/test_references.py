import pytest

from spacebox.model.errors import InvalidRequestError
from spacebox.model.templates.references import ImageReference, parse

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("debian", ("docker.io", "library/debian", "latest", None)),
        ("docker://team/app:1.0", ("docker.io", "team/app", "1.0", None)),
        ("index.docker.io/debian:12", ("docker.io", "library/debian", "12", None)),
        ("localhost/app", ("localhost", "app", "latest", None)),
        ("127.0.0.1:5000/a/b__c-d", ("127.0.0.1:5000", "a/b__c-d", "latest", None)),
        (f"Example.com/app@{DIGEST}", ("example.com", "app", None, DIGEST)),
        (f"example.com:443/app:V1@{DIGEST}", ("example.com:443", "app", "V1", DIGEST)),
        # Not a transport, but a repository with a tag.
        ("oci:layout", ("docker.io", "library/oci", "layout", None)),
    ],
)
def test_a_reference_gets_dockers_defaults(text, parts):
    assert parse(text) == ImageReference(*parts) == parse(str(parse(text)))


@pytest.mark.parametrize(
    "text",
    [
        *("", "App", "app:", "app@", "app\n", " app", "a//b", "app/", "/app", "app@sha256:ab"),
        *("dir:/etc", "oci-archive:/tmp/a.tar", "docker-daemon:app:1", "docker://docker://app"),
        *("--help", "-x.example.com/app", "https://example.com/app", "example.com/../app"),
        *("user:pass@example.com/app", "example.com:0/app", "0x7f.1/app", "[::1]:5000/app"),
        *("registry./app", "example.com/" + "a" * 250, "app:" + "t" * 129, "ａpp"),  # noqa: RUF001
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(InvalidRequestError, match="is not an image reference"):
        parse(text)
