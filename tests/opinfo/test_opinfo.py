"""Every OpInfo entry gives PyTorch's answer, or is a known gap that is refused by name. None is wrong."""

import functools
import zlib

import pytest

from tests.opinfo import document, gaps, harness, samples

GROUPS = 12


class Refused(Exception):
    """The one way in which a known gap may fail."""


def require_pass(outcome):
    if outcome.status == harness.REFUSED:
        raise Refused(outcome.detail)
    assert outcome.status in (harness.PASSED, harness.STATIC, harness.NOT_EXPORTED), outcome


def entries(dtype, dynamic=False):
    for name in samples.names(dtype):
        if dynamic and gaps.reason_for(name, dtype):
            continue  # the dynamic pass is for the ops that convert
        reason = gaps.reason_for(name, dtype, dynamic)
        marks = [pytest.mark.xfail(reason=reason, raises=Refused)] if reason else []
        yield pytest.param(name, dtype, id=f"{dtype}-{name}", marks=marks)


def group_of(dtype, group, limit, dynamic=False):
    """Samples of many entries, since a conversion costs more than a sample."""
    names = [name for name in samples.names(dtype) if zlib.crc32(name.encode()) % GROUPS == group]
    usable = [name for name in names if not gaps.reason_for(name, dtype, dynamic) and name not in gaps.NOT_EXPORTED]
    return [sample for name in usable for sample in samples.samples_of(name, dtype, limit)]


@pytest.mark.slow
@pytest.mark.parametrize("group", range(GROUPS))
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 4), ("int64", 1), ("int32", 1), ("bool", 1)])
def test_a_spread_of_samples_of_every_op_passes(dtype, limit, group):
    outcomes = list(harness.outcomes(group_of(dtype, group, limit)))

    assert [o for o in outcomes if o.status not in (harness.PASSED, harness.NOT_EXPORTED)] == []
    assert any(outcome.status == harness.PASSED for outcome in outcomes)


@pytest.mark.slow
def test_a_spread_of_ops_passes_at_another_size():
    outcomes = list(harness.outcomes(group_of("float32", 0, 1, dynamic=True), harness.run_dynamic, pack_size=1))

    assert [o for o in outcomes if o.status not in (harness.PASSED, harness.STATIC, harness.NOT_EXPORTED)] == []
    assert sum(outcome.status == harness.PASSED for outcome in outcomes) > len(outcomes) / 2


@pytest.mark.full(shard="opinfo")
@pytest.mark.parametrize(("name", "dtype"), [entry for dtype in samples.DTYPES for entry in entries(dtype)])
def test_every_sample_passes_in_the_interpreter_and_in_tensorflow(name, dtype):
    if chosen := samples.samples_of(name, dtype):
        require_pass(harness.verdict(chosen, functools.partial(harness.run_static, tensorflow=True)))


@pytest.mark.full(shard="opinfo")
@pytest.mark.parametrize(("name", "dtype"), list(entries("float32", dynamic=True)))
def test_dynamic_sizes_stay_dynamic(name, dtype):
    if chosen := samples.samples_of(name, dtype, limit=8):
        require_pass(harness.verdict(chosen, harness.run_dynamic, pack_size=1))


def test_the_page_on_ops_lists_the_current_gaps():
    page = document.PAGE.read_text()

    assert document.generated(page) == page, "run python -m tests.opinfo.document"
