"""Build steps that make very deep trees, or whose descendants write their output."""

import pytest

from spacebox import BuildError
from tests.integration.node.builds.helpers import context

DEEP = "d/" * 1100


@pytest.mark.slow
def test_a_deep_tree_is_built_and_copied(shop, tmp_path):
    dockerfile = f"""
FROM busybox AS first
RUN mkdir -p /tree/{DEEP} && echo deep > /tree/{DEEP}file
FROM busybox
COPY --from=first /tree /copy
COPY note /made/{DEEP}
"""
    shop.build("deep", context(tmp_path, dockerfile, {"note": "noted\n"}))
    box = shop.create(template="deep")
    assert box.run(["cat", f"/copy/{DEEP}file", f"/made/{DEEP}note"]).stdout == "deep\nnoted\n"


def test_late_output_is_logged_and_a_path_that_no_image_can_hold_is_refused(shop, tmp_path):
    half = f"{'n' * 200}/" * 13
    script = f"mkdir -p /a/{half} /b/{half} && mv /b /a/{half}; seq 999 | sort -n | tail -1 &"
    with pytest.raises(BuildError, match="4095"):
        shop.build("long", context(tmp_path, f"FROM busybox\nRUN {script}"))
    assert "\n999\n" in shop.printed
