"""Each row is read by its own fields, or refused with the cause, and the log shows what was read."""

import base64
import json
import random
import shutil

import pytest
from support.data_files import as_csv, as_jsonl, as_parquet, save, text_for
from support.tiny import make_tokenizer

from rankfold.config.sources import DataSource
from rankfold.data.corpus import Corpus
from rankfold.data.text import Text
from rankfold.errors import InputError
from rankfold.storage.output import MANIFEST
from rankfold.storage.store_root import StoreRoot

STRINGS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
ADDED = "{% for m in messages %}{{ '<' + m.role + '>' + m.content }}{% endfor %}"
PARTS = "{% for m in messages %}<{{ m.role }}>{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
TOOLS = (
    "{{ tools[0].name if tools }}{% for m in messages %}<{{ m.role }}{{ ' ' + m.name if 'name' in m }}>"
    "{{ m.content }}{{ m.tool_calls[0].function.name if 'tool_calls' in m }}{% endfor %}"
)
CHAT = [{"role": "user", "content": "Why so?"}, {"role": "assistant", "content": "None"}]
WRITTEN = "<user>Why so?<assistant>None"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content=None, template=STRINGS, **fields):
    (tokenizer := make_tokenizer()).chat_template = template
    path = name if content is None else save(name, content)
    return "".join(Corpus(DataSource(path=path, **fields), tokenizer, ("train",)))


@pytest.mark.parametrize(("name", "saved"), [("a.jsonl", as_jsonl), ("a.json", json.dumps)])
def test_chats_after_many_text_rows_are_read(name, saved):
    content = saved([{"text": "a b"}] * 64 + [{"messages": CHAT}] * 1000)
    assert read(name, content) == "\n\n".join(["a b"] * 64 + [WRITTEN] * 1000)
    assert read(name, column="messages") == "\n\n".join([WRITTEN] * 1000)


def renamed(role, content, user="user", assistant="assistant"):
    return [{role: who, content: m["content"]} for who, m in zip((user, assistant), CHAT, strict=True)]


LAYOUTS = {
    "text in messages": {"messages": renamed("role", "text")},
    "capital roles": {"Messages": renamed("role", "content", "User", "ASSISTANT")},
    "parts": {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
    "ShareGPT": {"id": "a1", "conversations": renamed("from", "value", "human", "gpt")},
    "Alpaca": {"instruction": "Why so?", "input": "", "output": "None"},
    "Dolly": {"instruction": "Why so?", "context": "", "response": "None", "category": "open_qa"},
    "GSM8K": {"question": "Why so?", "answer": "None"},
    "completions": {"prompt": "Why so?", "completion": "None"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("template", [STRINGS, ADDED, PARTS])
def test_the_usual_chat_layouts_agree(layout, template):
    assert read("a.jsonl", as_jsonl([LAYOUTS[layout]]), template) == WRITTEN


@pytest.mark.parametrize("layout", LAYOUTS)
def test_chats_are_the_same_in_every_format(layout):
    rows = [LAYOUTS[layout]] * 2
    # `as_csv` writes a list as a Python literal, as pandas does.
    saved = {"a.json": json.dumps(rows, indent=1), "a.csv": as_csv(rows), "a.parquet": as_parquet(rows)}
    assert {read(name, content) for name, content in saved.items()} == {f"{WRITTEN}\n\n{WRITTEN}"}


def test_every_field_of_a_prompt_is_read_with_or_without_a_template():
    content = as_jsonl([{"output": 0, "input": "1 - 1", "instruction": "Solve.", "system": "Be brief."}])
    assert read("a.jsonl", content) == "<system>Be brief.<user>Solve.\n\n1 - 1<assistant>0"
    assert read("a.jsonl", template=None) == "Be brief.\nSolve.\n\n1 - 1\n0"


@pytest.mark.parametrize(("template", "text"), [(STRINGS, "a\nb"), (ADDED, "a\nb"), (PARTS, "ab")])
def test_several_parts_are_joined_for_a_template_that_wants_a_string(template, text):
    parts = [{"type": "text", "text": "a"}, {"type": "image_url"}, {"type": "input_text", "text": "b"}]
    assert (
        read("a.jsonl", as_jsonl([{"messages": [CHAT[0] | {"content": parts}]}]), template) == f"<user>{text}"
    )


def test_a_template_may_take_parts_from_the_user_alone():
    template = PARTS.replace("{% for p", "{{ m.content if m.role != 'user' or m.content is string }}{% for p")
    template = template.replace("in m.content %}", "in m.content if m.role == 'user' %}")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    content = as_jsonl([{"messages": [CHAT[0], CHAT[1] | {"content": parts}]}])
    assert read("a.jsonl", content, template) == "<user>Why so?<assistant>a\nb"


def test_an_array_of_chats_may_have_tool_calls_and_names(logged):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
    result = {"role": "tool", "name": "add", "content": {"sum": 3}}
    rows = [{"messages": CHAT}, {"messages": [CHAT[0], call, result], "tools": '[{"name": "add"}]'}]
    expected = f'{WRITTEN}\n\nadd<user>Why so?<assistant>add<tool add>{{"sum": 3}}'
    assert read("a.json", json.dumps(rows, indent=2), TOOLS) == expected
    assert not logged.messages
    assert read("a.json", template=ADDED).endswith(
        '<assistant>[{"function": {"name": "add"}}]<tool>{"sum": 3}'
    )


@pytest.mark.parametrize("template", [STRINGS, PARTS])
def test_calls_and_reasoning_that_the_template_ignores_join_the_text(template):
    turn = CHAT[1] | {"reasoning_content": "Because.", "function_call": {"name": "é"}}
    text = read("a.jsonl", as_jsonl([{"messages": [CHAT[0], turn]}]), template)
    assert text.replace("\n", "") == '<user>Why so?<assistant>Because.None{"name": "é"}'


def test_a_template_that_writes_calls_or_text_gets_a_turn_for_each():
    template = STRINGS.replace("m.content", "m.tool_calls[0].name if m.tool_calls else m.content")
    turn = CHAT[1] | {"tool_calls": [{"name": "add"}]}
    assert read("a.jsonl", as_jsonl([{"messages": [CHAT[0], turn]}]), template) == WRITTEN + "<assistant>add"


@pytest.mark.parametrize("template", [STRINGS, PARTS])
@pytest.mark.parametrize("part", [{"type": "thinking", "thinking": "b"}, {"type": "text", "value": "b"}])
def test_a_part_that_the_template_does_not_write_is_refused(template, part):
    rows = [{"messages": [CHAT[0] | {"content": [part, {"type": "text", "text": "a"}]}]}]
    with pytest.raises(InputError, match=f"row 1: .* takes no part of type `{part['type']}`"):
        read("a.jsonl", as_jsonl(rows), template)


def test_a_turn_that_the_template_passes_over_is_refused_and_one_that_it_escapes_is_not():
    content = as_jsonl(
        [{"messages": [{"role": "user", "content": 'a "b"'}, {"role": "bot", "content": "c"}]}]
    )
    with pytest.raises(InputError, match=r"row 1: .* leaves out message 2, whose role is `bot`"):
        read("a.jsonl", content, "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    escaping = "{% for m in messages %}{{ m.content | tojson }}{% endfor %}"
    assert read("a.jsonl", template=escaping) == r'"a \"b\"""c"'


KINDS = "id,kind,body\n1,html,first one\n2,text,second one\n3,html,third one\n"


@pytest.mark.parametrize("content", [KINDS, KINDS.removeprefix("id"), KINDS.replace("\n", "\r\r\n")])
def test_a_cell_that_says_text_is_no_header(content):
    with pytest.raises(InputError, match=r"could be line 1 \(.*`body`\) or line \d \(`2`, `text`"):
        read("a.csv", content)
    assert read("a.csv", column="body") == "first one\n\nsecond one\n\nthird one"


def test_padding_and_a_repeated_header_are_no_text():
    assert read("a.csv", "id,text\n1,a b\0\0\nid,text\n2,c d,,\n") == "a b\n\nc d"


def test_a_word_between_commas_is_no_header():
    assert read("a.csv", "id;body\n1;a, text, b\n2;c d\n3;e f\n") == "a, text, b\n\nc d\n\ne f"


def lines(count, row):
    return as_jsonl([row] * count)


REFUSED = {
    "numbers.csv": ("text,body\n1,one two\n2,three four\n", "`text` holds numbers or labels, such as `1`"),
    "labels.csv": ("content,body\nhtml,one two\npdf,three four\n", "`content` holds numbers or labels"),
    "numbers.jsonl": (lines(9, {"text": 1.5}), "`text` holds numbers"),
    "late.jsonl": (
        lines(70, {"text": "a b"}) + lines(1, {"messages": 3, "text": "a b"}),
        "row 71: `messages`",
    ),
    "renamed.jsonl": (lines(70, {"text": "a b"}) + lines(1, {"body": "c d"}), "row 71: no column .* `body`"),
    "second.jsonl": (lines(70, {"a": "a b"}) + lines(1, {"a": "a", "b": "c d"}), "row 71: .* `a`, `b`"),
    "keys.jsonl": (lines(1, {"messages": [{"role": "user", "body": "a"}]}), "has `body` and no `content`"),
    "both.jsonl": (lines(1, {"messages": [CHAT[0] | {"text": "a"}]}), "different texts in `content`, `text`"),
    "part.jsonl": (lines(1, {"messages": [CHAT[0] | {"content": [{"type": "file"}]}]}), "of type `file`"),
    "choices.jsonl": (lines(1, {"question": "a", "choices": ["b", "c"], "answer": 1}), "`choices`"),
    "cut.csv": ('messages\n"[{""role"": ""user"", ""con"\n', "not valid JSON"),
    "open-quote.csv": ('id,text\n1,"one\n2,two\n3,three\n', "line 2 has a stray quote"),
    "inner-quote.csv": ('id,text\n1,"one\n2,he said "two" to me\n', "line 2 has a stray quote"),
    "two-quotes.csv": (
        'id,text\n1,"one\n2,two\n3,three"\n4,four\n',
        "lines 2 to 4 could be one row, or several",
    ),
    "two-quotes.tsv": ('who\ttext\nme\t"one\nyou\ttwo"\n', "lines 2 to 3 could be one row"),
    "split.csv": ("id,text\n1,one\nand more\n", "Expected 2 fields in line 3, saw 1"),
    "no-header.csv": ("1,Hello there\n2,Good day\n", "no column is clearly the text"),
    "one-column.csv": ("body\na b\ntext\nc d\n", "could be line 1 .* or line 3"),
    "wide.txt": ("some plain words".encode("utf-16-le"), "not UTF-8 text"),
    "wide.jsonl": (lines(2, {"text": "a"}).encode("utf-16-le"), "not UTF-8 text"),
    "random.bin": (bytes(random.Random(0).choices(range(128), k=999)), "not UTF-8 text"),
    "zeroed.txt": ("a b " * 9999 + "\0" * 512, "not UTF-8 text"),
    "replaced.jsonl": (lines(9, {"text": "a \ufffd\ufffd"}), "not UTF-8 text"),
    "pointer.txt": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "cut.json": (json.dumps([{"text": "a"}] * 3, indent=1)[:-2], "line 10 is not JSON"),
    "two.json": ('[\n"a"]\n["b"]', "line 3 follows the end"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_could_be_misread_is_refused(name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize("separator", ",;\t|")
def test_any_text_that_a_csv_writer_saves_comes_back(separator):
    draws = random.Random(0)
    texts = ["a " + "".join(draws.choices(["b", " ", ",", ";", '"', "\n", "text"], k=9)) for _ in range(300)]
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    assert read("a.csv", as_csv(rows, separator)) == "\n\n".join(texts)


@pytest.mark.parametrize(
    ("path", "fields"), [("d", {}), ("d/*", {}), ("d/**/*.js*", {}), ("d", {"split": "train"})]
)
def test_stores_and_outputs_in_a_data_folder_are_left_out(path, fields):
    StoreRoot("d/out.store").create()
    save("d/out.store/artifacts/a/zarr.json", '{"node_type": "group"}')
    save(f"d/out/keep-0.5/{MANIFEST}", "{}")
    save("d/out/keep-0.5/report.json", '{"text": "a report"}')
    save("d/rows.jsonl", lines(1, {"text": "a b"}))
    assert read(path, **fields) == "a b"


def test_the_log_shows_the_columns_the_rows_and_the_start(logged):
    text = text_for(make_tokenizer(), "<s> {% for m in messages %}{{ m.content }} </s> {% endfor %}")
    rows = [
        {"question": "w1", "answer": "w2 é", "note": "a b"},
        {"text": None, "note": "a b"},
        *[{"text": "w3 w4"}] * 2,
    ]
    text.draw(save("a.jsonl", as_jsonl(rows)), 4, 1, 0, 0)
    text.first_windows(save("b.txt", "w5 w6 w7"), 4, None)
    assert logged.messages == [
        "a.jsonl: 3 rows used (2 from `text`; 1 from `question`, `answer`), 1 skipped as empty (1 with prose "
        "in other columns); not read: `note`. It starts: '<s> w1 </s> w2 <unk> </s> w3 w4 w3 w4'",
        "b.txt: plain text. It starts: '<s> w5 w6 w7'",
    ]


def test_neither_the_log_nor_a_refusal_has_control_characters(logged):
    (tokenizer := make_tokenizer()).add_tokens(["\x1b[2J", "\n"])
    name = save("a\x1b[31m\x07.jsonl", lines(9, {"text": "w1 \x1b[2J\n w2", "\x1b[1mb\r": "a b"}))
    text_for(tokenizer).draw(name, 4, 1, 0, 0)
    with pytest.raises(InputError) as refusal:
        read(name, column="c")
    assert logged.messages[0].isprintable() and r"w1 \x1b[2J" in logged.messages[0]
    assert str(refusal.value).isprintable() and "there is no column `c`" in str(refusal.value)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "gemma3_text", "mistral", "gpt_neox"])
def test_a_model_without_its_tokenizer_is_named(tmp_path, family):
    save("config.json", json.dumps({"model_type": family}))
    with pytest.raises(InputError, match=r"^model: .* has no tokenizer; copy"):
        Text(tmp_path, False)


@pytest.mark.parametrize("name", ["tokenizer.json", "tekken.json", "tokenizer.model"])
def test_a_tokenizer_that_does_not_load_is_named(tmp_path, llama, name):
    shutil.copy(llama / "config.json", tmp_path)
    save(name, '{"version": ')
    with pytest.raises(InputError, match=rf"^model: cannot load the tokenizer in .* from {name}"):
        Text(tmp_path, False)


def test_a_tokenizer_that_is_only_tekken_json_reads_text(tmp_path):
    vocabulary = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode()} for n in range(256)]
    special = [{"rank": n, "token_str": name} for n, name in enumerate(["<unk>", "<s>", "</s>", "<pad>"])]
    config = {"pattern": r"\s?\w+|.", "default_vocab_size": 260, "default_num_special_tokens": 4}
    save("config.json", json.dumps({"model_type": "llama"}))
    save("tekken.json", json.dumps({"config": config, "vocab": vocabulary, "special_tokens": special}))
    text = Text(tmp_path, False)
    assert text.decode(text.first_windows(save("a.txt", "one two"), 7, 1)[0]) == "one two"


@pytest.mark.parametrize("cell", [7, "html"])
def test_numbers_or_labels_further_down_are_refused_and_a_few_are_not(cell):
    odd = {"text": cell, "body": "c d"}
    with pytest.raises(InputError, match="`text` holds numbers or labels"):
        read("a.jsonl", as_jsonl([{"text": "a b"}] * 100 + [odd] * 200))
    assert read("a.jsonl", as_jsonl([{"text": "a b"}] * 64 + [odd] * 3)).endswith(
        f"a b\n\n{cell}" + f"\n\n{cell}" * 2
    )


def test_the_summary_names_files_and_tools_that_are_not_read():
    chat = [CHAT[0] | {"content": {"text": "Why so?"}}, CHAT[1]]
    save("a.jsonl", as_jsonl([{"messages": chat, "tools": [{"name": "add"}]}]))
    save("b.md", "c d")
    (tokenizer := make_tokenizer()).chat_template = STRINGS
    corpus = Corpus(DataSource(path="."), tokenizer, ("train",))
    assert "".join(corpus) == WRITTEN
    assert corpus.summary().endswith("not read: `tools`; other files, not read: 1, such as `b.md`")
