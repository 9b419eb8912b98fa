"""Agreement with fairseq: the same tokens and text, and scores within 1e-3."""

import re

import pytest

TOLERANCE = 1e-3
_SCORE = re.compile(r"(-?\d+\.\d{4,}(?:e-?\d+)?)")


def assert_same_lines(ours, theirs):
    ours, theirs = ([_SCORE.split(line) for line in lines] for lines in (ours, theirs))
    assert theirs, "fairseq printed nothing to compare with"
    assert [parts[::2] for parts in ours] == [parts[::2] for parts in theirs]
    our_scores, their_scores = (
        [float(score) for parts in lines for score in parts[1::2]] for lines in (ours, theirs)
    )
    assert our_scores == pytest.approx(their_scores, abs=TOLERANCE)


def assert_same_values(ours, theirs):
    if isinstance(theirs, list):
        assert len(ours) == len(theirs)
        for our_item, their_item in zip(ours, theirs, strict=True):
            assert_same_values(our_item, their_item)
    else:
        assert ours == (pytest.approx(theirs, abs=TOLERANCE) if type(theirs) is float else theirs)
