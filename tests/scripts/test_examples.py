import importlib.util
import re

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow


def run_example(name, *args):
    done = run_python(f"examples/{name}.py", *args)
    assert done.returncode == 0, done.stderr
    return done


def losses(done):
    return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]


def checksums(done):
    found = re.findall(r"step +(\d+) .* batch (\w+)", done.stdout)
    return {int(step): checksum for step, checksum in found}


def test_pretraining_resumes_on_other_devices_and_skips_a_spike(tmp_path, monkeypatch):
    if "cannot import name" in run_python(code="from flax import nnx").stderr:
        pytest.skip("This release of Flax does not work with this release of JAX.")
    whole = run_example("pretraining", f"--folder={tmp_path}", "--steps=25")
    expected = checksums(whole)
    assert len(set(expected.values())) == 25
    assert losses(whole)[-1] < losses(whole)[0] / 2
    assert "This is not text." in whole.stderr

    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    resumed = run_example("pretraining", f"--folder={tmp_path}", "--steps=25")
    assert checksums(resumed) == {step: expected[step] for step in range(21, 26)}
    assert losses(resumed) == pytest.approx(losses(whole)[20:], abs=0.002)

    flags = [f"--folder={tmp_path}", "--steps=18", "--restore=10", "--skip=5"]
    skipped = run_example("pretraining", *flags)
    assert checksums(skipped) == {step: expected[step] for step in range(16, 19)}
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["10"]


def test_fine_tuning_learns_from_the_answers_only():
    done = run_example("fine_tuning")
    # Five answers hold six words and five end marks. Each comes 32 times in each of 4 epochs.
    assert f"trained on {11 * 32 * 4} answer tokens" in done.stdout
    assert losses(done)[-1] < 0.05 < losses(done)[0]


def test_audio_evaluates_each_clip_once():
    done = run_example("audio")
    assert "75 of 75 clips right" in done.stdout
    assert losses(done)[-1] < losses(done)[0] / 4


def test_mixup_evaluates_each_image_once():
    done = run_example("mixup")
    assert "50 of 50 images right" in done.stdout
    assert losses(done)[-1] < losses(done)[0]


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs PyTorch")
def test_torch_loader_feeds_every_epoch():
    done = run_example("torch_loader")
    assert re.findall(r"steps (\d+)", done.stdout) == ["6"] * 3
    assert "weights 1.00 -2.00 3.00" in done.stdout


def test_preference_pairs_teach_the_chosen_answer():
    done = run_example("preferences")
    assert losses(done)[0] == pytest.approx(0.693)
    assert losses(done)[-1] < 0.1


def test_maxtext_ramps_up_resumes_and_evaluates_each_source(tmp_path):
    whole = run_example("maxtext_batches", f"--folder={tmp_path}")
    assert re.findall(r"rows +(\d+)", whole.stdout) == ["8"] * 4 + ["16"] * 8
    # 40 documents of each source are held out, and each has five tokens, so four targets.
    assert re.findall(r"of (\w+): .* on (\d+)", whole.stdout) == [("books", "160"), ("web", "160")]
    assert losses(whole)[1] < losses(whole)[0] < 1
    resumed = run_example("maxtext_batches", f"--folder={tmp_path}")
    assert checksums(resumed) == {step: checksums(whole)[step] for step in (11, 12)}
    assert losses(resumed) == losses(whole)


def test_colocated_loaders_resume():
    assert "resumed at step 3 with the same batch: True" in run_example("colocated").stdout


def test_rollouts_learn_from_rewards_that_are_worked_out_on_the_host():
    rewards = list(map(float, re.findall(r"reward (\S+)", run_example("rollout_prompts").stdout)))
    assert rewards[0] < 0.2 and rewards[-1] > 0.8


def test_packed_chats_keep_every_image():
    # Every four chats have six images, seven words of answer and four end marks.
    found = run_example("image_chats").stdout
    assert "120 images and 220 answer tokens, as (8, 6, 16, 16, 3)" in found


def test_lerobot_learns_from_the_frame_of_each_step():
    done = run_example("lerobot")
    assert "frames (16, 2, 32, 32, 3)" in done.stdout
    assert losses(done)[-1] < 0.05 < 5 < losses(done)[0]


def test_diffusion_saves_latents_once_and_has_a_shape_for_each_bucket():
    done = run_example("diffusion")
    assert "saved 120 latents, and then 0" in done.stdout
    assert "[(16, 8, 8, 3), (8, 12, 6, 3), (8, 6, 12, 3)]" in done.stdout
    assert losses(done)[-1] < losses(done)[0] / 100


def test_speech_cuts_each_utterance_where_the_manifest_says():
    found = run_example("speech").stdout
    assert "[(32, 4000), (16, 8000), (8, 16000)]" in found and "160 of 160" in found
