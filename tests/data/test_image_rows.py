"""Rows with images, as people save them."""

import csv
import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from support.tiny import make_tokenizer
from support.tiny_vision import read_rows, save_vision_model, write_questions, write_rows

from rankfold.config.sources import DataSource
from rankfold.data.chat import Chat
from rankfold.data.image_rows import ImageRow
from rankfold.data.reader import Reader
from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return Reader(Checkpoint(str(save_vision_model(tmp_path_factory.mktemp("model"), "idefics3"))), False)


@pytest.fixture
def questions(tmp_path):
    return write_questions(tmp_path, 6)


@pytest.fixture
def read(reader, questions):
    def first(data, length=128, **settings):
        path = write_rows(questions.with_name("rows.jsonl"), data) if isinstance(data, list) else data
        return reader.first(DataSource(path=str(path), **settings), length, None)

    return first


def content(sequences):
    return [(sample.digest, sample.extent) for sample in sequences.image_samples.values()]


def test_every_way_to_save_the_rows_gives_the_same(read, questions, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows, expected = read_rows(questions), content(read(questions))
    assert len(expected) == 6
    (windows := tmp_path / "windows.jsonl").write_bytes(
        b"\xef\xbb\xbf" + questions.read_bytes().replace(b"\n", b"\r\n\r\n")
    )
    (array := tmp_path / "array.json").write_text(json.dumps(rows, indent=1))
    with (sheet := tmp_path / "sheet.csv").open("w", encoding="utf-8-sig", newline="") as file:
        lines = [[r["image"], r["question"], json.dumps(r["choices"]), "ABCD"[r["answer"]]] for r in rows]
        csv.writer(file, delimiter=";").writerows(
            [["My quiz"], ["Image", "Question", "Choices", "Answer"], *lines, [""] * 4]
        )
    inside = [r | {"image": {"bytes": (tmp_path / r["image"]).read_bytes(), "path": None}} for r in rows]
    pq.write_table(pa.Table.from_pylist(inside), parquet := tmp_path / "rows.parquet")
    spelt = [row | {"answer": row["choices"][row["answer"]]} for row in rows]
    renamed = [
        {
            "image_path": r["image"],
            "question": r["question"],
            "options": r["choices"],
            "answer": r["answer"] * 1.0,
        }
        for r in rows
    ]
    for data in (windows, array, sheet, parquet, spelt, renamed):
        assert content(read(data)) == expected
    names = [row | {"image": row["image"].removeprefix("images/")} for row in rows]
    assert content(read(names, images=str(tmp_path / "images"))) == expected


def test_conversations_in_the_usual_layouts_agree(read):
    image, reply = "images/0.png", {"role": "assistant", "content": "w7"}
    parts = [{"type": "image"}, {"type": "text", "text": "w5 w6"}]
    rows = [
        {"image": image, "question": "w5 w6", "answer": "w7"},
        {"images": [image], "messages": [{"role": "user", "content": parts}, reply]},
        {"images": [image], "messages": [{"role": "user", "content": "<image>w5 w6"}, reply]},
        {"messages": [{"role": "user", "content": [parts[0] | {"image": image}, parts[1]]}, reply]},
        {
            "image": image,
            "conversations": [{"from": "human", "value": "<image>\nw5 w6"}, {"from": "gpt", "value": "w7"}],
        },
    ]
    assert len(set(content(read(rows)))) == 1
    assert content(read(rows[3:4])) == content(read(rows[:1]))
    caption, blind = read([{"image": image, "text": "w7"}, rows[0] | {"image": None}]).image_samples.values()
    assert caption.extent.start > 0 == blind.extent.start


def test_a_photo_is_turned_as_its_camera_says(read, questions, tmp_path):
    image, row = Image.open(tmp_path / "images/0.png"), read_rows(questions)[0]
    (exif := Image.Exif())[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    assert len(set(content(read([row, row | {"image": "turned.png"}])))) == 1


def test_an_answer_that_looks_like_an_index_may_be_the_choice_itself():
    row = {"question": "w1", "choices": ["1.0", "2.0", "3.0"], "answer": "2.0"}
    assert ImageRow.of(row, Path()).messages[-1] == ImageRow.reply(1)


def test_a_turn_of_an_image_alone_still_has_a_part_as_text():
    (tokenizer := make_tokenizer()).chat_template = "{{ messages[0].content[0].type }}"
    assert Chat(tokenizer).render([{"role": "user", "content": [{"type": "image"}]}]) == "text"


def test_a_transparent_drawing_is_put_on_white(read, questions, tmp_path):
    for name, ground in (("clear", (0, 0, 0, 0)), ("white", "white")):
        (drawing := Image.new("RGBA", (40, 40), ground)).paste("black", (10, 10, 30, 30))
        drawing.save(tmp_path / f"{name}.png")
    rows = [read_rows(questions)[0] | {"image": f"{name}.png"} for name in ("clear", "white")]
    assert len(set(content(read(rows)))) == 1


def test_a_template_for_parts_keeps_the_words_of_text_alone(reader, read):
    words = reader.text.tokenizer.convert_tokens_to_ids(["w5", "w6", "w7"])
    assert reader.text.prompt("w5 w6 w7")[2:5] == words
    chat = read([{"image": None, "messages": [{"role": "user", "content": "w5 w6 w7"}]}] * 2, length=6)
    assert not chat.image_samples and chat.tokens[0, 2:5].tolist() == words


def test_draws_depend_on_the_seed_alone_and_may_cut_a_rows_end(reader, read, questions):
    source = DataSource(path=str(questions), processor={"do_image_splitting": False})
    drawn, others = reader.draw(source, 128, 3, 0, 9)
    assert len(others) == 3 and len({*content(drawn), *content(others)}) == 6
    assert content(reader.draw(source, 128, 3, 0, 0)[0]) == content(drawn)
    assert content(reader.draw(source, 128, 3, 1, 0)[0]) != content(drawn)
    assert drawn.image_samples[0].extent.start < min(
        s.extent.start for s in read(questions).image_samples.values()
    )
    cut = reader.draw(source, 16, 3, 0, 0)[0]
    assert torch.equal(cut.tokens, drawn.tokens[:, :16])
    assert torch.equal(cut.image_samples[0].inputs()["input_ids"][0], cut.tokens[0])
    with pytest.raises(InputError, match="has 6 rows, and 7 are needed"):
        reader.draw(source, 128, 7, 0, 0)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"image": "absent.png"}, {}, "row 2 of .*no image at .*absent.png"),
        ({"image": "questions.jsonl"}, {}, "row 2 of .*cannot read its image"),
        ({"image": "https://me:secret@example.org/a.png"}, {}, "^(?!.*secret).*its image is a URL"),
        ({"answer": 9}, {}, "answer `9` is none of its"),
        ({"answer": None}, {}, "no `answer`"),
        ({"answer": "1", "choices": ["1", "2"]}, {}, "could mean two choices"),
        ({"choices": "w1 or w2"}, {}, "must be a list"),
        ({"question": None}, {}, "needs `messages`"),
        ({"messages": ["w1"]}, {}, "need a `role`"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}] * 2}]}, {}, "mark 2 images"),
        ({}, {"length": 20}, "`length` is 20"),
        ({}, {"processor": {"do_image_spliting": False}}, "did you mean `do_image_splitting`"),
        ({}, {"column": "question", "images": "."}, "do not apply"),
    ],
)
def test_a_bad_row_is_named(read, questions, change, settings, message):
    good = read_rows(questions)[0]
    with pytest.raises(InputError, match=message):
        read([good, good | change], **settings)
