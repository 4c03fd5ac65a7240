"""`run_code` in one real sandbox, which the tests share."""

import asyncio

import pytest

from spacebox import AsyncSandbox, InvalidRequestError, NotFoundError

PNG = b"\x89PNG"


@pytest.fixture(scope="module")
def box(shared_server):
    yield shared_server.create(template="code-interpreter", env={"WHOSE": "sandbox"})
    shared_server.delete_all_and_check(but=[shared_server.resident.id])


def test_state_lasts_and_output_is_streamed(box):
    seen = []
    first = box.run_code("import sys; x = 6; print('out'); print('err', file=sys.stderr)")
    second = box.run_code("print('\u96ea'); x * 7", on_stdout=seen.append)
    assert (first.stdout, first.stderr, first.results, first.error) == ("out\n", "err\n", [], None)
    assert (second.text, "".join(seen)) == ("42", "\u96ea\n")
    assert second.execution_count == first.execution_count + 1


def test_the_libraries_are_loaded_already(box):
    names = ["numpy", "pandas", "matplotlib", "scipy", "sklearn", "seaborn", "openpyxl"]
    assert box.run_code(f"import sys; [n for n in {names} if n not in sys.modules]").text == "[]"


def test_results_are_rich(box):
    (table,) = box.run_code("import pandas; pandas.DataFrame({'a': [1.5, None]})").results
    assert (table.is_main, table.data) == (True, {"a": [1.5, None]})
    assert "<table" in table.html
    assert "1.5" in table.text

    code = "from IPython.display import HTML; display(HTML('<b>hi</b>')); {'k': [1]}"
    shown, last = box.run_code(code).results
    assert (shown.is_main, shown.html, last.json) == (False, "<b>hi</b>", {"k": [1]})

    code = "import matplotlib.pyplot as plt; plt.plot([3, 4]); plt.title('T'); plt.show()"
    (figure,) = box.run_code(code).results
    assert figure.png.startswith(PNG)
    assert (figure.chart["type"], figure.chart["title"]) == ("line", "T")
    assert figure.chart["elements"][0]["points"] == [[0, 3], [1, 4]]

    unasked = box.run_code("plt.boxplot([[1, 2, 3]], labels=['as for E2B']);")
    assert unasked.error is None
    assert unasked.results[0].png.startswith(PNG)


@pytest.mark.parametrize(
    ("form", "limit", "code"),
    [
        ("data", 100_000, "import numpy, pandas; pandas.DataFrame(numpy.zeros((SIZE, 1), int))"),
        ("json", 2**20, "['x' * (SIZE - 4)]"),
        pytest.param(
            "chart",
            20_000,
            "import matplotlib.pyplot as plt; plt.plot(range(SIZE)); plt.show()",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["cells", "json", "points"],
)
def test_a_value_past_its_limit_is_shown_without_its_data(box, form, limit, code):
    within, past = (box.run_code(code.replace("SIZE", str(n))) for n in (limit, limit + 1))
    assert getattr(within.results[0], form)
    assert (getattr(past.results[0], form), bool(past.results[0].text)) == (None, True)


def test_an_error_carries_its_traceback(box):
    error = box.run_code("def culprit():\n    return 1 / 0\nculprit()").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / 0" in error.traceback
    assert "\x1b" not in error.traceback


def test_a_timeout_interrupts_and_keeps_the_state(box):
    late = box.run_code("kept = 1\nwhile True: pass", timeout=2)
    assert late.error.name == "TimeoutError"
    assert box.run_code("kept").text == "1"


def test_a_calls_variables_last_for_that_call(box):
    code = "import os; os.environ['WHOSE']"
    assert box.run_code(code, env={"WHOSE": "call"}).text == "call"
    assert box.run_code(code).text == "sandbox"


@pytest.mark.slow
def test_bash_keeps_its_state_through_a_failure_and_a_timeout(box):
    def bash(code, **options):
        return box.run_code(code, language="bash", **options)

    assert bash("cd /tmp; n=6; echo $WHOSE", env={"WHOSE": "call"}).stdout == "call\n"
    failed = bash("(exit 3)").error
    assert (failed.name, failed.value) == ("ExitStatus", "3")
    assert bash("sleep 1000", timeout=2).error.name == "TimeoutError"
    assert bash('echo "$((n * 7))\t$PWD $WHOSE"').stdout == "42\t/tmp sandbox\n"


@pytest.mark.slow
def test_a_context_has_its_own_state_until_it_is_restarted_or_deleted(box):
    box.run_code("outer = 1")
    context = box.contexts.create(cwd="/tmp")
    assert context in box.contexts.list()
    code = "import os; inner = 1; os.getcwd(), 'outer' in dir()"
    assert box.run_code(code, context=context).text == "('/tmp', False)"
    assert box.run_code("'inner' in dir()").text == "False"

    box.contexts.restart(context)
    assert box.run_code("'inner' in dir()", context=context.id).text == "False"
    box.contexts.delete(context)
    with pytest.raises(NotFoundError):
        box.run_code("1", context=context)


@pytest.mark.parametrize("options", [{"language": "r"}, {"language": "bash", "context": "python"}])
def test_a_bad_language_is_refused_by_name(box, options):
    with pytest.raises(InvalidRequestError) as caught:
        box.run_code("1", **options)
    assert caught.value.details["field"] == "language"


def test_a_context_needs_a_directory(box):
    with pytest.raises(InvalidRequestError, match="/missing is not a directory"):
        box.contexts.create(cwd="/missing")


def test_async_calls_to_one_context_take_turns(box, shared_server):
    async def main():
        where = {"url": shared_server.url, "token": shared_server.token}
        same = await AsyncSandbox.connect(box.id, **where)
        await same.run_code("n = 0")
        done = await asyncio.gather(*(same.run_code("n += 1; n") for _ in range(4)))
        assert sorted(each.text for each in done) == ["1", "2", "3", "4"]
        assert "python" in [context.id for context in await same.contexts.list()]

    asyncio.run(main())


# Last, since the kernel that replaces this one has no library loaded.
@pytest.mark.slow
def test_running_out_of_memory_is_named_and_restarts_the_kernel(box):
    error = box.run_code("hoard = []\nwhile True: hoard.append(b'x' * 2**25)").error
    assert error.name == "OutOfMemoryError"
    assert box.run_code("'hoard' in dir()").text == "False"
