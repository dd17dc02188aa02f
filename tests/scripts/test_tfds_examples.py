import pytest

from tests.scripts.test_examples import losses, run_example

pytestmark = pytest.mark.slow


def test_imagenet_evaluates_each_image_once():
    done = run_example("imagenet")
    assert "50 of 50 images right" in done.stdout
    assert losses(done)[-1] < losses(done)[0] / 4


def test_the_robot_policy_carries_over_to_held_out_episodes():
    done = run_example("robot_policy")
    assert "held out" in done.stdout.splitlines()[-1]
    assert losses(done)[-1] < losses(done)[0] / 10
