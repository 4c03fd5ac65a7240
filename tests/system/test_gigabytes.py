import hashlib
import os

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_a_gibibyte_of_file_and_of_output_arrives_whole(fresh):
    block, sent = os.urandom(2**20 - 4), hashlib.md5()

    def blocks():
        for n in range(1024):
            sent.update(piece := n.to_bytes(4) + block)
            yield piece

    def digest(pieces):
        received = hashlib.md5()
        for piece in pieces:
            received.update(piece)
        return received.digest()

    assert fresh.files.write("big", blocks()) == 2**30
    assert digest(fresh.files.stream("big")) == sent.digest()
    assert digest(output.data for output in fresh.start(["cat", "big"])) == sent.digest()
