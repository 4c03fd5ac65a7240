"""A registry's image runs on any runtime."""

from tests.support import oci


def test_a_command_runs_straight_from_a_registry_and_its_sandbox_forks(make_home, tmp_path):
    image = oci.Image([oci.busybox_layer()], {"Env": ["WORD=pulled"]})
    with oci.Registry(tmp_path / "registry") as registry:
        reference = registry.push("app:1", image)
        home = make_home(**registry.settings).start()
        ran = home.cli("run", "--image", reference, "--", "sh", "-c", "echo $WORD")
        assert ran.stdout == b"pulled\n"
        box = home.create(image=reference)
    assert (box.info.image_digest, box.info.boot_mode) == (image.digest, "snapshot")
    box.run("echo $WORD > /made").check()
    (child,) = box.fork()
    assert child.files.read_text("/made") == "pulled\n"
