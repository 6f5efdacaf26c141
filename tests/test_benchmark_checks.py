"""The benchmarks' count of wrong queries catches wrong rows, and forgives a different choice among ties."""

import numpy as np
import pytest

from benchmarks.checking import count_wrong
from benchmarks.synthetic import random_cell
from benchmarks.workloads import Workload
from tests import oracle
from tests.samples import expected, sample

ROWS = np.array([[0], [1], [1], [5]], np.uint8)


@pytest.mark.parametrize(
    ("answer", "wrong"), [([0, 1], 0), ([2, 0], 0), ([1, 2], 1), ([0, 3], 1), ([0, 0], 1), ([0, -1], 1)]
)
def test_only_a_set_of_nearest_rows_is_right(answer, wrong):
    assert count_wrong(Workload(ROWS, ROWS[:1], 2), [np.array([answer])], 1e6)[0] == [wrong]


def test_a_row_that_finds_itself_is_wrong():
    answers = [oracle.kneighbors(ROWS, queries, 1)[1] for queries in (None, ROWS)]
    assert count_wrong(Workload(ROWS, None, 1), answers, 1e6)[0] == [0, 3]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_queries_outside_the_sample_are_checked_against_the_other_answers(metric):
    ranking = expected("gaussian", 7, metric)[1]
    workload = Workload(*sample("gaussian"), 6, metric)
    wrong, method = count_wrong(workload, [np.delete(ranking, 5, axis=1), ranking[:, :6]], 0)
    assert wrong == [24, 0]
    assert "a sample of 16 of 24" in method


def test_a_sweep_cell_can_be_rerun_alone():
    (name, first), (again, second) = random_cell(0, 1), random_cell(0, 1)
    assert name == again
    np.testing.assert_array_equal(first.X, second.X)
