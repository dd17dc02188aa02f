"""Texts, chats, images, sounds and videos that are refused."""

import functools
import io

import numpy as np
import pytest
import tifffile
import tokenizers

import jaxfeed as jf
from tests.cures.following import follow, refused
from tests.formats.writing import encoded, picture, saved
from tests.image.test_unusual_files import animation, tiff
from tests.test_laws import LETTERS
from tests.text.test_masks import PLAIN, TOKENIZER, answer, in_turns, text, user
from tests.video.test_unusual_files import sound
from tests.video.test_video import COUNT, video

ASKED = "<turn>user:?<end><turn>assistant:"
THINKS = in_turns("{{ m.reasoning_content if show_thinking }}{{ m.content }}")
PIXELS, FLOATS = picture(4, 4), np.full((2, 2), 0.5, "f4")
PNG = encoded(PIXELS, "PNG")


def tokenized(row, **options):
    return lambda: [
        row["tokens"] for row in jf.from_source([row]).map(jf.text.tokenize(LETTERS, **options))
    ]


def chatted(*messages, template=PLAIN, **options):
    def texts():
        function = jf.text.chat(TOKENIZER, template=template, **options)
        return [
            text(row["tokens"]) for row in jf.from_source([{"messages": [*messages]}]).map(function)
        ]

    return texts


def shape(function, *arguments, **options):
    return lambda: list(np.shape(function(*arguments, **options)))


def images(rows, function=jf.image.decode, batched=False):
    return lambda: [np.shape(row["image"]) for row in rows.map(function, batched)]


def with_dropout(dropout):
    model = tokenizers.models.BPE({"x": 0, "y": 1, "xy": 2}, [("x", "y")], dropout=dropout)
    function = functools.partial(jf.text.tokenize, tokenizers.Tokenizer(model))
    return lambda: jf.from_arrays(["xy"]).map(function())


IMAGES, TALK = jf.from_arrays({"image": [PNG]}), (user("?"), answer("A"))
BANDS = tiff(np.zeros((5, 4, 4), "u1"), photometric="minisblack")
PAIR = {"image": "bilinear", "mask": "nearest"}
# Each is the advice, what is refused, what it says to write, and the result of that.
CASES = [
    ("with field=", tokenized({"body": "a"}), tokenized({"body": "a"}, field="body"), [[97]]),
    ("decode bytes in a map", tokenized({"text": b"a"}), tokenized({"text": "a"}), [[97]]),
    ("Drop or rename it", tokenized({"text": "a", "tokens": 1}), tokenized({"text": "a"}), [[97]]),
    ("dropout", with_dropout(0.1), with_dropout(None), [{"tokens": [2]}]),
    ("Pass template=", chatted(*TALK, template=None), chatted(*TALK), [f"{ASKED}A<end>"]),
    (
        "pass generation_prompt=True",
        chatted(user("?")),
        chatted(user("?"), generation_prompt=True),
        [ASKED],
    ),
    (
        'Pass variables={"eos_token": text}',
        chatted(*TALK, template=PLAIN.replace("<end>", "{{ eos_token }}")),
        chatted(
            *TALK,
            template=PLAIN.replace("<end>", "{{ eos_token }}"),
            variables={"eos_token": "<end>"},
        ),
        [f"{ASKED}A<end>"],
    ),
    (
        'Pass variables={"today": value}',
        chatted(*TALK, template="{{ today() }}" + PLAIN),
        chatted(*TALK, template="{{ today() }}" + PLAIN, variables={"today": lambda: "Now"}),
        [f"Now{ASKED}A<end>"],
    ),
    (
        "try variables= with",
        chatted(user("?"), answer("A", reasoning="So"), template=THINKS),
        chatted(
            user("?"),
            answer("A", reasoning="So"),
            template=THINKS,
            variables={"show_thinking": True},
        ),
        [f"{ASKED}SoA<end>"],
    ),
    (
        "rename it to one of them",
        chatted({"role": "asker", "content": "?"}, answer("A")),
        chatted(*TALK),
        [f"{ASKED}A<end>"],
    ),
    (
        "marks them with {% generation %}",
        chatted(*TALK, template="{{ messages | map(attribute='content') | join(' ') }}"),
        chatted(
            *TALK,
            template="{{ messages[0].content }} "
            "{% generation %}{{ messages[1].content }}{% endgeneration %}",
        ),
        ["? A"],
    ),
    (
        "without batched=True",
        images(IMAGES, lambda c: {"image": jf.image.decode(c["image"])}, True),
        images(IMAGES),
        [(4, 4, 3)],
    ),
    (
        'pass mode="native"',
        shape(jf.image.decode, FLOATS),
        lambda: jf.image.decode(FLOATS, mode="native").ravel(),
        [0.5] * 4,
    ),
    (
        'Pass mode="native" to keep them',
        shape(jf.image.decode, tiff(FLOATS)),
        lambda: jf.image.decode(tiff(FLOATS), mode="native").ravel(),
        [0.5] * 4,
    ),
    (
        "tifffile.imread(io.BytesIO(data))",
        shape(jf.image.decode, BANDS, mode="native"),
        shape(lambda data: tifffile.imread(io.BytesIO(data)), BANDS),
        [5, 4, 4],
    ),
    (
        'For the first, pass mode="RGB"',
        shape(jf.image.decode, animation("GIF"), mode="native"),
        lambda: [jf.image.decode(animation("GIF"), mode="RGB").ndim],
        [3],
    ),
    (
        "use jf.video.decode",
        shape(jf.image.decode, animation("GIF"), mode="native"),
        lambda: [len(jf.video.decode(animation("GIF"))) > 1],
        [True],
    ),
    (
        "such as jf.image.resize",
        shape(jf.image.decode, [b""]),
        shape(jf.image.resize, [b""], 2),
        [1, 2, 2, 3],
    ),
    (
        "Give a size and a mode that suit them all",
        shape(jf.image.decode, [PNG, encoded(picture(2, 2), "PNG")]),
        shape(jf.image.decode, [PNG, encoded(picture(2, 2), "PNG")], 2),
        [2, 2, 2, 3],
    ),
    (
        "Resize them to one size first",
        shape(jf.image.center_crop, {"image": PIXELS, "mask": PIXELS[:2]}, 2, field=PAIR),
        lambda: (
            jf.image.center_crop(
                jf.image.resize({"image": PIXELS, "mask": PIXELS[:2]}, 4, field=PAIR), 2, field=PAIR
            )["mask"].shape
        ),
        [2, 2, 3],
    ),
    (
        "Give this function to random_map",
        images(IMAGES, lambda row: jf.image.random_flip(row, 4)),
        images(IMAGES.random_map(jf.image.random_flip, 0)),
        [(4, 4, 3)],
    ),
    (
        "Give it to map, not to random_map",
        images(IMAGES.random_map(jf.image.decode, 0)),
        images(IMAGES),
        [(4, 4, 3)],
    ),
    (
        "Call random_map before batch",
        lambda: IMAGES.batch(1).random_map(jf.image.random_flip, 0),
        lambda: IMAGES.random_map(jf.image.random_flip, 0).batch(1)[0]["image"].shape,
        [1, 4, 4, 3],
    ),
    (
        "Pass field=",
        lambda: jf.image.decode({"jpg": PNG}),
        lambda: jf.image.decode({"jpg": PNG}, field="jpg")["jpg"].shape,
        [4, 4, 3],
    ),
    (
        "rate=None to keep each file's own",
        shape(jf.audio.decode, sound("WAV")),
        shape(jf.audio.decode, sound("WAV"), rate=None),
        [16_000],
    ),
    (
        'field="audio/bytes"',
        lambda: jf.audio.decode({"audio": {"bytes": sound("WAV")}}, None),
        lambda: (
            jf.audio.decode({"audio": {"bytes": sound("WAV")}}, None, field="audio/bytes")["audio"][
                "bytes"
            ].shape
        ),
        [16_000],
    ),
    (
        "Name another with into=",
        lambda: jf.audio.length({"audio": sound("WAV"), "samples": 0}, None),
        lambda: [jf.audio.length({"audio": sound("WAV"), "samples": 0}, None, into="n")["n"]],
        [16_000],
    ),
    (
        "Choose them by jf.audio.info",
        shape(jf.audio.decode, sound("WAV"), None, seconds=(0, 2)),
        lambda: (
            jf.audio.decode(
                sound("WAV"), None, seconds=(0, jf.audio.info(sound("WAV"))["seconds"])
            ).shape
        ),
        [16_000],
    ),
    (
        "Choose them by jf.video.length",
        lambda: jf.video.decode(video(), [COUNT]),
        lambda: [len(jf.video.decode(video(), [jf.video.length(video()) - 1]))],
        [1],
    ),
    (
        "Pass frames=",
        shape(jf.video.decode, [PNG], seconds=[0]),
        shape(jf.video.decode, [PNG], frames=[0]),
        [1, 4, 4, 3],
    ),
]


@pytest.mark.parametrize(("words", "wrong", "cured", "rows"), CASES, ids=[c[0] for c in CASES])
def test_the_advice_gives_the_result(words, wrong, cured, rows):
    follow(words, lambda make: make(), wrong, cured, rows)


def test_a_path_gets_a_root_that_holds_it(tmp_path):
    path = saved(tmp_path / "a/1.png", PNG)
    (tmp_path / "b").mkdir()
    refused("for a path, pass root=", lambda: jf.image.decode(str(path)))
    refused("Give a root that holds it", lambda: jf.image.decode(str(path), root=tmp_path / "b"))
    assert np.array_equal(jf.image.decode(str(path), root=tmp_path), PIXELS)
    refused("Put it there", lambda: jf.image.decode("2.png", root=tmp_path))
    saved(tmp_path / "2.png", PNG)
    assert np.array_equal(jf.image.decode("2.png", root=tmp_path), PIXELS)
    refused("omit root= for a file's bytes", lambda: jf.image.decode(PNG, root=tmp_path))
    assert np.array_equal(jf.image.decode(PNG), PIXELS)
