from spacebox import Template
from tests.support import oci
from tests.support.home import Home

SMALL = {"default_memory_mib": 256, "build_memory_mib": 256, "build_disk_mib": 512}


class BuildingHome(Home):
    def __init__(self, directory, **settings):
        super().__init__(directory, **SMALL | settings)

    @property
    def where(self):
        return {"url": self.url, "token": self.token}

    def build(self, name, context=None, **options):
        """Returns the release. Its log is in `printed`."""
        pieces = []
        try:
            return Template.build(name, context, on_log=pieces.append, **self.where | options)
        finally:
            self.printed = "".join(pieces)

    def build_base(self, directory):
        image = oci.Image([oci.busybox_layer()], {"Env": ["PATH=/bin", "FROM_BASE=base"]})
        self.build("busybox", archive=oci.docker_archive(directory / "busybox.tar", image))
        return self


def context(directory, dockerfile, files=None):
    for name, text in {"Dockerfile": dockerfile, **(files or {})}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def recipe(*steps, base="busybox"):
    """Text is a command to run."""
    steps = [{"run": {"command": step}} if isinstance(step, str) else step for step in steps]
    return {"origin": {"from_template": {"base": base}}, "steps": steps}
