"""Every format gives the same windows, and bad data a message that names the cause."""

import json
import socket
import sys

import datasets
import numpy as np
import pytest
import torch
from support.data_files import as_csv, as_jsonl, as_parquet, from_windows, save, text_for
from support.tiny import VOCABULARY, make_tokenizer, words
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rankfold.config.sources import DataSource
from rankfold.data import sampling as excerpts
from rankfold.data import text as text_module
from rankfold.data.corpus import Corpus
from rankfold.errors import InputError

TEXTS = ['Grüße, "世界"; one\ntwo', "007", "three\tfour | 😀"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
GAPPY = [{"id": 7, "text": None}, *ROWS[:1], {"id": 8, "text": " "}, {"id": None, "text": None}, *ROWS[1:]]
WHOLE = "\n\n".join(TEXTS)
CHAT = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]
TEMPLATE = "<s> {% for m in messages %}{{ 'w9 ' if 'name' in m }}{{ m.content }} </s> {% endfor %}"


def read(path, **fields):
    return "".join(Corpus(DataSource(path=path, **fields), make_tokenizer(), ("train",)))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def text():
    return text_for(make_tokenizer(), TEMPLATE)


SAVED = {
    "plain.txt": WHOLE,
    "wiki.raw": WHOLE,
    "windows.txt.gz": from_windows(WHOLE),
    "données [1]/語.jsonl": as_jsonl(ROWS),
    "windows.jsonl": from_windows("\n" + as_jsonl(GAPPY).replace("\n", "\n\n")),
    "drifting.jsonl": "\n".join(
        as_jsonl([row | {"id": id}]) for row, id in zip(ROWS, (1, "a", {}), strict=True)
    ),
    "lines.json.gz": as_jsonl(ROWS),
    "array.json": from_windows(json.dumps(GAPPY, indent=2)),
    "strings.json": json.dumps(TEXTS),
    "plain.csv.gz": as_csv(ROWS),
    "WINDOWS.CSV": from_windows("\n" + as_csv(GAPPY, ";") + "\n"),
    "titled.csv": "Export, March\n\n" + as_csv(ROWS, "|").replace("text", " Text ", 1),
    "tabs.tsv": as_csv(ROWS, "\t"),
    "one-column.csv": as_csv([{"text": text} for text in TEXTS], ";"),
    "other-name.csv": as_csv(ROWS, ";").replace("text", "body", 1),
    "gappy.parquet": as_parquet(GAPPY),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_text(name):
    assert read(save(name, SAVED[name])) == WHOLE


@pytest.mark.parametrize("path", ["corpus", "corpus/*", "corpus/**/[abc].*"])
def test_folders_and_globs_join_their_files_in_order(path):
    save("corpus/a.txt", TEXTS[0])
    save("corpus/a.jsonl", "")
    save("corpus/b.csv", as_csv(ROWS[1:2]))
    save("corpus/more/c.jsonl", as_jsonl(ROWS[2:]))
    save("corpus/README.md", "not data")
    assert read(path) == WHOLE


def test_a_data_set_is_read_by_config_and_split(text):
    splits = [{"split": split, "path": f"en/{split}.jsonl"} for split in ("train", "test")]
    configs = [{"config_name": "en", "data_files": splits}, {"config_name": "de", "data_files": "de.jsonl"}]
    save("set/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    save("set/en/train.jsonl", as_jsonl([{"text": "w1 w1"}]))
    save("set/en/test.jsonl", as_jsonl([{"text": "w2 w2"}]))
    save("set/de.jsonl", as_jsonl(ROWS))
    assert read("set", config="de") == WHOLE
    assert read("set", config="en", split="test") == "w2 w2"
    english = DataSource(path="set", config="en")
    assert text.draw(english, 3, 1, 0, 0)[0].tolist() == [[1, 5, 5]]
    assert text.first_windows(english, 3, 1).tolist() == [[1, 6, 6]]
    with pytest.raises(InputError, match=r"no split `dev`.* train, test"):
        read("set", config="en", split="dev")
    with pytest.raises(InputError, match=r"'fr' not found.*'en', 'de'"):
        read("set", config="fr")


def test_an_unreachable_hub_is_named():
    with pytest.raises(InputError, match="taken for a hub data set"):
        read("someone/corpus")


def test_local_tables_touch_no_network_and_leave_no_copy(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: calls.append(address) or [])
    monkeypatch.setattr(datasets.load, "get_session", lambda: calls.append("download count"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    for setting in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH", "EXTRACTED_DATASETS_PATH"):
        monkeypatch.setattr(datasets.config, setting, tmp_path / "cache")
    assert read(save("a.csv.gz", as_csv(ROWS))) == read(save("a.parquet", as_parquet(ROWS))) == WHOLE
    assert not calls
    assert {path.name for path in tmp_path.iterdir()} == {"a.csv.gz", "a.parquet"}


def test_plain_text_needs_no_datasets(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert read(save("a.txt.gz", WHOLE)) == WHOLE
    with pytest.raises(InputError, match="pip install datasets"):
        read(save("a.parquet", as_parquet(ROWS)))


@pytest.mark.parametrize("name", ["qa.csv", "qa.jsonl"])
def test_an_unclear_column_is_listed_and_can_be_named(name):
    rows = [{"title": "why", "body": text} for text in TEXTS]
    save(name, as_csv(rows, ";") if name == "qa.csv" else as_jsonl(rows))
    assert read(name, column="body") == WHOLE
    for column in (None, "reply"):
        with pytest.raises(InputError, match="columns are `title`, `body`"):
            read(name, column=column)


REFUSED = {
    "empty.txt": ("", "has 0 tokens"),
    "empty.jsonl": ("\n", "has 0 tokens"),
    "header.csv": ("id,text\n", "has 0 tokens"),
    "short.txt": (words(20), "has 20 tokens, which make 2 windows of 8, and 3 are needed"),
    "latin.txt": ("Grüße".encode("latin-1"), "not UTF-8"),
    "wide.csv": (as_csv(ROWS).encode("utf-16"), "not UTF-8"),
    "unquoted.csv": ("id,text\n1,one, two\n", "Expected 2 fields in line 2"),
    "title.csv": ("Report\nid;body\n1;one\n", "`Report` looks like a title"),
    "latin.jsonl": ('{"text": "Grüße"}'.encode("latin-1"), "not UTF-8"),
    "twice.csv": ("text,text\na,b\n", "two columns are named `text`"),
    "headless.csv": ("It was a dark night.\nAnd stormy.\n", "no column is clearly the text"),
    "broken.jsonl": ('{"text": "a"}\n{"text": \n', "broken.jsonl: line 2 is not JSON"),
    "broken.parquet": ("text", "cannot read broken.parquet"),
    "turns.jsonl": (as_jsonl([{"conversations": [{"who": "human", "said": "a"}]}]), "a `role` and a"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_data_is_refused_with_the_cause(text, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        text.draw(save(name, content), 8, 3, 0, 0)


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("length", [2, 4, 7, 8])
def test_chat_rows_follow_the_template_without_a_doubled_bos_or_padding(bos, length):
    text = text_for(make_tokenizer(bos), TEMPLATE)
    windows = text.first_windows(save("chat.jsonl", as_jsonl([{"messages": CHAT}] * 9)), length, None)
    assert [VOCABULARY[token] for token in windows[0]] == ("<s> w1 w2 </s> w3 </s> " * 2).split()[:length]
    assert not ((windows[:, :-1] == 1) & (windows[:, 1:] == 1)).any()
    assert text.tokenizer.pad_token_id not in windows


def test_a_message_does_not_gain_the_keys_of_others(text):
    rows = [{"messages": [CHAT[0] | {"name": "a"}, CHAT[1]]}]
    window = text.first_windows(save("chat.parquet", as_parquet(rows)), 7, 1)[0]
    assert text.tokenizer.decode(window) == "<s> w9 w1 w2 </s> w3 </s>"


@pytest.mark.parametrize(
    ("template", "message"), [(None, "no chat template"), ("{{ raise_exception('no system') }}", "no system")]
)
def test_chat_rows_that_the_model_cannot_write_are_refused(template, message):
    with pytest.raises(InputError, match=message):
        text_for(make_tokenizer(), template).draw(
            save("chat.jsonl", as_jsonl([{"messages": CHAT}])), 4, 1, 0, 0
        )


def test_a_text_file_is_tokenised_whole_and_drawn_by_one_permutation(text):
    """Published figures depend on exactly these windows."""
    content = "<s> " + words(70_000)
    ids = text.tokenizer(content, add_special_tokens=False).input_ids
    windows = [[1, *ids[start : start + 15]] for start in range(0, len(ids) - 14, 15)]
    order = np.random.default_rng(5).permutation(len(windows))
    drawn, spare = text.draw(save("a.txt", content), 16, 6, 5, 3)
    assert drawn.tolist() + spare.tolist() == [windows[index] for index in order[:9]]
    assert text.first_windows("a.txt", 16, None).tolist() == windows
    assert text.first_windows("a.txt", 16, 4).tolist() == windows[:4]


def test_evaluation_reads_only_the_start(text):
    save("a.txt", words(100_000).encode() + b"\xff")
    assert text.first_windows("a.txt", 16, 4).shape == (4, 16)


COUNT = 6000
NUMBERED = [{"text": " ".join(f"é{n};" for n in range(start, start + 20))} for start in range(0, COUNT, 20)]
BOOK = " ".join(row["text"] for row in NUMBERED)
LARGE = {
    "a.txt": from_windows(BOOK),
    "a.txt.gz": BOOK,
    "a.jsonl": from_windows(as_jsonl(NUMBERED)),
    "one-row.jsonl": as_jsonl([{"text": BOOK}]),
    "a.csv": as_csv(NUMBERED),
    "a.parquet": as_parquet(NUMBERED),
}


@pytest.fixture
def numbered(monkeypatch):
    """A reader for which 30 kB is large, and whose token ids are positions in the corpus."""
    monkeypatch.setattr(text_module, "WHOLE_CHARACTERS", 5000)
    monkeypatch.setattr(text_module, "_CHARACTERS_PER_TOKEN", 14)
    monkeypatch.setattr(text_module, "SCAN_CHARACTERS", 10_000)
    monkeypatch.setattr(excerpts, "SCAN_CHARACTERS", 10_000)
    tokenizer = Tokenizer(models.WordLevel({f"é{n};": n for n in range(COUNT)} | {"?": COUNT}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return text_for(PreTrainedTokenizerFast(tokenizer_object=tokenizer))


@pytest.mark.parametrize("name", LARGE)
def test_a_large_corpus_is_sampled_from_all_over(numbered, name, monkeypatch):
    sizes, encode = [], numbered._encode
    monkeypatch.setattr(numbered, "_encode", lambda text: sizes.append(len(text)) or encode(text))
    drawn, spare = numbered.draw(save(name, LARGE[name]), 16, 24, 0, 8)
    assert sum(sizes) < len(BOOK) / 4
    assert (drawn.shape, spare.shape) == ((24, 16), (8, 16))
    assert set((drawn[:, 8] * 3 // COUNT).tolist()) >= {0, 1, 2}
    assert (drawn.diff() == 1).all(1).sum() >= 20
    assert set(drawn.flatten().tolist()) & set(spare.flatten().tolist()) <= {COUNT}
    assert torch.equal(numbered.draw(name, 16, 24, 0, 0)[0], drawn)
    assert not torch.equal(numbered.draw(name, 16, 24, 1, 0)[0], drawn)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_a_large_corpus_can_be_used_up(numbered, name):
    windows = torch.cat(numbered.draw(save(name, LARGE[name]), 16, 360, 0, 100))
    known = windows[windows != COUNT]
    assert len(known) == len(known.unique()) > 0.9 * COUNT
    with pytest.raises(InputError, match=r"has 6\d\d\d tokens"):
        numbered.draw(name, 16, 500, 0, 0)


def test_a_file_that_is_sampled_only_in_part_says_so(numbered, monkeypatch, caplog):
    monkeypatch.setattr(excerpts, "_REACH_CHARACTERS", 6000)
    monkeypatch.setattr(excerpts.log, "handlers", [caplog.handler])
    numbered.draw(save("a.txt.gz", BOOK), 16, 4, 0, 0)
    assert "only the first 6,000 characters" in caplog.text


def test_scoring_all_of_a_huge_corpus_is_refused(numbered):
    with pytest.raises(InputError, match="--samples"):
        numbered.first_windows(save("a.txt", BOOK), 16, None)
