import re

import pytest

from tests.scripts.test_examples import losses, run_example

pytestmark = pytest.mark.slow


def final_error(done, counted):
    return float(re.search(rf"mean squared error (\S+) on {counted}", done.stdout)[1])


def test_weather_forecasts_each_held_out_hour_down_to_the_noise():
    done = run_example("weather")
    assert 0.08 < final_error(done, "94 forecasts") < 0.1 < losses(done)[0]


def test_graphs_are_each_evaluated_once():
    done = run_example("graphs")
    assert final_error(done, "100 graphs") < losses(done)[0] / 100
