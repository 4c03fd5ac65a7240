import itertools
import json

from hypothesis import given
from hypothesis import strategies as st

from spacebox.api.common.json_limits import ValueCounter

TEXT = st.text('\\",[{x\u2200')
DOCUMENTS = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def values_in(document):
    """An empty collection counts as if it held one."""
    if isinstance(document, str):
        return 0
    items = document.values() if isinstance(document, dict) else document
    return max(len(items), 1) + sum(map(values_in, items))


@given(DOCUMENTS, st.lists(st.integers(0, 60)))
def test_values_are_counted_and_text_is_not_wherever_the_body_is_cut(document, cuts):
    body, counter = json.dumps(document, ensure_ascii=False).encode(), ValueCounter()
    for start, end in itertools.pairwise([0, *sorted(cuts), None]):
        counter.add(body[start:end])
    assert counter.values == values_in(document)


def test_a_wide_encoding_hides_no_value():
    (counter := ValueCounter()).add('["\u2200",1,2]'.encode("utf-16"))
    assert counter.values == 3
