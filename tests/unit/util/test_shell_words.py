import time
from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spacebox.model.errors import InvalidRequestError
from spacebox.util.shell_words import MAX_LENGTH, expand, expand_heredoc, quote

VARIABLES = {"A": "one", "EMPTY": "", "P": "a/b.tar.gz", "STAR": "x*y", "BIG": "a" * MAX_LENGTH}


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("$A-${A}x$Ax $UNSET.", "one-onex ."),
        ("""'$A' "$A 'x'" \\$A""", "$A one 'x' $A"),
        (r'"\n\"\$\\" \n', r'\n"$\ n'),
        ("5$ $1a $$ a}/ end\\", "5$ a  a}/ end"),
        ("${UNSET:-d}|${EMPTY:-d}|${EMPTY-d}|${UNSET-d}|${A:-d}", "d|d||d|one"),
        ("${UNSET:+d}|${EMPTY:+d}|${EMPTY+d}|${UNSET+d}|${A:+d}", "||d||d"),
        ("${A:?no}${EMPTY?no}", "one"),
        ('${UNSET:-${EMPTY:-"a}$A"}}', "a}one"),
        ("${P#*.} ${P##*.} ${P%.*} ${P%%.*} ${P#x}", "tar.gz gz a/b.tar a/b a/b.tar.gz"),
        (r"${P/./_} ${P//./_} ${P/\//-} ${P/b*./}", "a/b_tar.gz a/b_tar_gz a-b.tar.gz a/gz"),
        (r"${STAR%\*y} ${A#?} ${A//*/x} ${A/z/x}", "x ne x one"),
    ],
)
def test_words_expand_as_in_docker(word, expected):
    assert expand(word, VARIABLES) == expected


@pytest.mark.parametrize(
    ("word", "reason"),
    [
        ("'a", "closing '"),
        ('"a', 'closing "'),
        ("${A:-x", "closing }"),
        ("${A/x}", "closing /"),
        ("${A", "must have a name"),
        ("${}", "must have a name"),
        ("${A:1:2}", "must have a name"),
        (r"${A#\x}", "backslash"),
        ("${EMPTY:?set $A}", "EMPTY: set one"),
        ("${UNSET?}", "UNSET: it must have a value"),
        ("${X:-" * 5000, "nested"),
        ("$BIG.", "more than 131071"),
        ("${BIG//a/$BIG}", "more than 131071"),
        ("${BIG##*}" * 20000, "too much work"),
        ("${BIG//a/}" * 20000, "too much work"),
        ("${X+$BIG}" * 20000, "too much work"),
        ("${BIG/" + "?" * 60000 + "b/}", "too much work"),
        ("''" * (MAX_LENGTH + 1), "too long"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_words_are_refused_quickly(word, reason):
    began = time.process_time()
    with pytest.raises(InvalidRequestError, match=reason):
        expand(word, VARIABLES)
    assert time.process_time() - began < 2


def test_many_stars_do_not_backtrack():
    assert expand("${BIG##" + "*a" * 40 + "b}", VARIABLES) == VARIABLES["BIG"]


def test_a_heredoc_keeps_its_quotes():
    assert expand_heredoc("""it's "$A" \\$A\n""", VARIABLES) == """it's "one" $A\n"""


@given(st.text() | st.text("$A{}'\"\\ \n"))
def test_quoted_text_expands_to_itself(text):
    assert expand(quote(text), VARIABLES) == text


def test_the_longest_text_can_be_quoted():
    assert expand(quote("$" * MAX_LENGTH), {}) == "$" * MAX_LENGTH


@given(st.text("ab", max_size=8), st.text("ab*?", max_size=5))
def test_trimming_agrees_with_trying_every_cut(value, pattern):
    cuts = range(len(value) + 1)
    tails = [value[cut:] for cut in cuts if fnmatchcase(value[:cut], pattern)] or [value]
    heads = [value[:cut] for cut in cuts if fnmatchcase(value[cut:], pattern)] or [value]
    found = [expand(f"${{V{each}{pattern}}}", {"V": value}) for each in ("#", "##", "%", "%%")]
    assert found == [tails[0], tails[-1], heads[-1], heads[0]]
