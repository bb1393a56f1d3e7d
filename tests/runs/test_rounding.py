import io

import numpy as np

from fieldguide.csv_files import write_rows
from fieldguide.runs.records import round_probabilities


def test_probabilities_keep_seven_digits_in_python_and_in_a_table():
    values = np.float32([0, 1, 1e-44, *10 ** np.random.default_rng(0).uniform(-30, 0, 1000)])
    expected = [float(f"{value:.7g}") for value in values.tolist()]
    np.testing.assert_allclose(round_probabilities(values), expected, rtol=1e-15)
    write_rows(stream := io.StringIO(), [("=a", values.tolist(), None)])
    name, *cells, empty = stream.getvalue().removesuffix("\r\n").split(",")
    assert (name, list(map(float, cells)), empty) == ("'=a", expected, "")
