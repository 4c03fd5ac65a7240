"""The templates that are built on demand."""

from spacebox import Template

TOOLS = """
echo 'int main() { return 0; }' | cc -x c -o /usr/local/bin/made - && made && touch /code/file &&
node -p '6 * 7' && command -v npm jq socat ss >/dev/null
"""


def test_base_has_node_and_a_compiler(server):
    assert server.create(template="base").run(TOOLS).check().stdout == "42\n"


def test_listing_builds_nothing(make_home):
    home = make_home().start()
    listed = Template.list(url=home.url, token=home.token)
    assert [each.name for each in listed] == ["base", "code-interpreter", "docker", "seed"]
    assert not list(home.paths.home.glob("images/[bcd]*"))


def test_setup_names_the_templates_that_it_knows(shared_server):
    refused = shared_server.cli("setup", "--with", "nothing", check=False)
    assert b"--with takes one of base, code-interpreter, docker" in refused.stderr
