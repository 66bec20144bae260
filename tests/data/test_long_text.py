"""Long texts and long rows are read in bounded memory, with the result of reading them whole."""

import json
import random
import tracemalloc

import pytest
import torch
from support.data_files import as_csv, as_jsonl, save, text_for
from support.tiny import make_tokenizer, words
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from rankfold.config.sources import DataSource
from rankfold.data import encoding, json_rows, long_text, sampling
from rankfold.data.characters import cleaned
from rankfold.data.corpus import Corpus
from rankfold.errors import InputError


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def corpus_of(path):
    return Corpus(DataSource(path=path), make_tokenizer(), ("train",))


@pytest.mark.parametrize("kind", ["bytes", "digits in threes", "sentencepiece"])
@pytest.mark.parametrize("spaces", [[" ", "  ", "\n\n", " \n"], []])
def test_chunks_give_the_ids_of_one_call(kind, spaces, monkeypatch):
    monkeypatch.setattr(encoding, "_CHUNK", 400)
    monkeypatch.setattr(encoding, "_CONTEXT", 64)
    draws = random.Random(0)
    text = "".join(draws.choices(["the", "re", "'s", "12", "7", ".", "語", "é", "<s>", *spaces], k=9000))
    tokenizer = Tokenizer(models.BPE())
    if kind == "sentencepiece":  # merges reach across spaces
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s+(?!\S)"), "isolated")
    tokenizer.train_from_iterator([text], trainers.BpeTrainer(vocab_size=150, special_tokens=["<s>"]))
    sizes = []

    def encode(part):
        sizes.append(len(part))
        return tokenizer.encode(part).ids

    chunks = encoding.encode_chunks(encode, [text[:7], text[7:5000], text[5000:]])
    assert [token for chunk in chunks for token in chunk] == tokenizer.encode(text).ids
    assert max(sizes) <= 464


@pytest.mark.parametrize("block", [13, 14, 50])
@pytest.mark.parametrize("ascii_only", [True, False])
def test_json_is_the_same_wherever_its_blocks_end(block, ascii_only, monkeypatch):
    monkeypatch.setattr(long_text, "LONG_CHARACTERS", 40)
    monkeypatch.setattr(json_rows, "PIECE_CHARACTERS", block)
    draws = random.Random(block)
    alphabet = ["a", " ", '"', "\\", "\\u", "\r\n", "\r", "😀", "語", "{", "]"]
    texts = ["".join(draws.choices(alphabet, k=draws.choice([1, 9, 300]))) for _ in range(60)]
    rows = [{"n": -1.5e-9, "text": text, "deep": [{"a": text}], "ok": False} for text in texts]
    saved = [json.dumps(row, ensure_ascii=ascii_only) for row in rows]
    whole = [
        json_rows.parse_line(iter(line[n : n + block] for n in range(0, len(line), block)), "")
        for line in saved
    ]
    array = list(json_rows.json_rows(corpus_of(save("a.json", f"[{', '.join(saved)}]")).files[0]))
    for found in (whole, array):
        assert any(isinstance(row["text"], long_text.LongText) for row in found)
        for row, text in zip(found, texts, strict=True):
            assert cleaned(str(row["text"])) == cleaned(str(row["deep"][0]["a"])) == cleaned(text)
            assert (row["n"], row["ok"]) == (-1.5e-9, False)
            if isinstance(row["text"], long_text.LongText):
                assert row["text"][5:77] == cleaned(text)[5:77]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_long_row_is_never_held_whole(name):
    book = "😀 some words\n" * 1_000_000
    save(name, json.dumps({"text": book} if name == "a.jsonl" else [book], ensure_ascii=False))
    tracemalloc.start()
    at = 0
    for piece in corpus_of(name):
        assert book.startswith(piece, at)
        at += len(piece)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert at == len(book)
    assert peak < 2 * len(book)  # as one string it takes 4 bytes a character


@pytest.mark.parametrize("written", ["m.content | trim", "m.content | tojson"])
@pytest.mark.parametrize("name", ["chat.jsonl", "pair.jsonl", "chat.csv", "pair.csv"])
def test_a_long_message_is_written_as_a_short_one_would_be(name, written, monkeypatch):
    reply = " " + 'say "é"\n' * 20_000
    chat = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": reply}]
    rows = [{"messages": chat} if "chat" in name else {"question": "a b", "answer": reply}]
    (tokenizer := make_tokenizer()).chat_template = (
        "{% for m in messages %}[{{ " + written + " }}]{% endfor %}"
    )
    corpus = Corpus(DataSource(path=save(name, (as_csv if "csv" in name else as_jsonl)(rows))), tokenizer, ())
    whole = "".join(corpus)
    monkeypatch.setattr(long_text, "LONG_CHARACTERS", 5000)
    assert "".join(corpus) == whole and whole.count("say") == 20_000


def test_a_long_row_that_is_cut_off_is_refused():
    with pytest.raises(InputError, match="line 1 is not JSON: Unterminated string"):
        list(corpus_of(save("a.jsonl", '{"text": "' + "a b " * 300_000)))


def test_a_row_that_spans_many_windows_is_parsed_once(monkeypatch):
    monkeypatch.setattr(sampling, "SCAN_CHARACTERS", 1000)
    parse, places = sampling.parse_line, []
    monkeypatch.setattr(
        sampling, "parse_line", lambda line, place: places.append(place) or parse(line, place)
    )
    book = words(300_000)
    found = sampling.excerpts(corpus_of(save("a.jsonl", as_jsonl([{"text": book}]))), 500, 0, 40)
    taken = [next(found) for _ in range(40)]
    assert len(places) == 1
    assert len(set(taken)) == 40 and all(len(part) > 490 and part in book for part in taken)


def test_a_corpus_that_is_drawn_from_whole_is_tokenised_in_small_calls(monkeypatch):
    text, sizes, content = text_for(make_tokenizer()), [], words(100_000)
    ids = text._ids
    monkeypatch.setattr(text, "_ids", lambda part: sizes.append(len(part)) or ids(part))
    drawn, spare = text.draw(save("a.txt", content), 101, 8, 0, 2000)
    assert max(sizes) < 70_000
    assert sorted(torch.cat([drawn, spare])[:, 1:].tolist()) == sorted(
        torch.tensor(ids(content)).view(-1, 100).tolist()
    )


def test_scoring_the_start_of_a_long_row_tokenises_little_more(monkeypatch):
    text, sizes = text_for(make_tokenizer()), []
    ids = text._ids
    monkeypatch.setattr(text, "_ids", lambda part: sizes.append(len(part)) or ids(part))
    windows = text.first_windows(save("a.jsonl", as_jsonl([{"text": words(400_000)}])), 64, 1)
    assert windows.tolist() == [[1, *ids(words(63))]]
    assert sum(sizes) < 100_000
