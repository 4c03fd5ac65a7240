"""Build steps whose output or files lie out of the ordinary way."""

import pytest

from spacebox import BuildError
from tests.templates.helpers import context

DEEP = "d/" * 1100


def test_a_deep_tree_is_built_copied_and_its_steps_late_output_logged(shop, tmp_path):
    dockerfile = f"""
FROM busybox AS first
RUN mkdir -p /tree/{DEEP} && echo deep > /tree/{DEEP}file; seq 3000 | sort -n | tail -1 &
FROM busybox
COPY --from=first /tree /copy
COPY note /made/{DEEP}
"""
    shop.build("deep", context(tmp_path, dockerfile, {"note": "noted\n"}))
    assert "3000\n" in shop.printed
    box = shop.create(template="deep")
    assert box.run(["cat", f"/copy/{DEEP}file", f"/made/{DEEP}note"]).stdout == "deep\nnoted\n"


def test_a_path_that_no_image_can_hold_fails_the_build_with_the_limit(shop, tmp_path):
    half = f"{'n' * 200}/" * 13
    dockerfile = f"FROM busybox\nRUN mkdir -p /a/{half} /b/{half} && mv /b /a/{half}"
    with pytest.raises(BuildError, match="4095"):
        shop.build("long", context(tmp_path, dockerfile))
