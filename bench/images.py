"""Creating straight from a registry's image."""

from functools import partial

from bench.commands import first_command, in_turns
from bench.report import at_most, compare
from spacebox import Template
from tests.support import oci
from tests.support.home import Home


def run(scratch, quick):
    with oci.Registry(scratch / "registry") as registry:
        reference = registry.push("app", oci.Image([oci.busybox_layer()]))
        home = Home(scratch / "images", **registry.settings).start()
        try:
            Template.build("app", image=reference, url=home.url, token=home.token)
            first_command(home, image=reference)
            sources = {"image": reference}, {"template": "app"}
            image, template = in_turns(15, *(partial(first_command, home, **x) for x in sources))
            what = "Create and a first command, from a cached image"
            compare(what, image, "A template of it", template, at_most(1.2))
        finally:
            home.close()
