"""`rankfold eval` and `rankfold generate` as a user meets them, and calibration on the model's own text."""

import json
import shutil

import pytest
import torch
from support.tiny import make_tokenizer, save_model, words, write_job
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.cluster.engine import Engine
from rankfold.config.job_file import load_job
from rankfold.coordinator.own_samples import own_samples
from rankfold.inference import tasks
from rankfold.planning.plan import Plan
from rankfold.reporting.progress import Progress
from rankfold.storage.store import Store
from rankfold.workers.stages.generate import Sampling, pick


def invoke(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def output(*args):
    result = invoke(*args, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def written(model, *args):
    return [row["tokens"] for row in output("generate", model, "--max-new-tokens", 4, *args)]


def test_prompts_come_from_options_and_files(llama, tmp_path):
    (tmp_path / "p.txt").write_text("w1 w2\n\nw3\n")
    (tmp_path / "p.jsonl").write_text('{"prompt": "w1 w2"}\n"w3"\n')
    rows = output("generate", llama, "--prompt", "w1 w2", "--prompt", "w3", "--max-new-tokens", 4)
    for name in ("p.txt", "p.jsonl"):
        assert written(llama, "--prompts", tmp_path / name) == [row["tokens"] for row in rows]
    assert invoke("generate", llama, "--prompt", "w3", "--max-new-tokens", 4).stdout == rows[1]["text"] + "\n"


def test_the_chat_template_and_the_end_tokens_are_the_checkpoint_own(llama, tmp_path):
    chat, tokenizer = shutil.copytree(llama, tmp_path / "chat"), make_tokenizer()
    tokenizer.chat_template = "<s> {% for m in messages %}w7 {{ m.content }} {% endfor %}w8"
    tokenizer.save_pretrained(chat)
    (tmp_path / "p.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "w1"}]}))
    templated, plain = written(llama, "--prompt", "w7 w1 w8", "--prompt", "w1")
    assert written(chat, "--prompt", "w1", "--prompts", tmp_path / "p.jsonl") == [templated, templated]
    assert written(chat, "--prompt", "w1", "--no-chat") == [plain]

    (chat / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, plain[0]]}))
    (row,) = output("generate", chat, "--prompt", "w1", "--no-chat")
    assert (row["text"], row["tokens"], row["finish"]) == ("", plain[:1], "eos")


def test_writing_ends_at_the_model_context(tmp_path):
    model = save_model(tmp_path, "gpt2", max_position_embeddings=8)
    assert list(map(len, written(model, "--prompt", words(5), "--prompt", words(1)))) == [2, 4]


def test_sampling_draws_from_the_distribution_that_transformers_would():
    logits, count = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)), 5000
    tokens = pick(logits.expand(count, -1), Sampling(0.7, 10, 0.8), torch.arange(count) / count)
    for warp in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(10), TopPLogitsWarper(0.8)):
        logits = warp(None, logits)
    assert logits[0, tokens].isfinite().all()
    torch.testing.assert_close(tokens.bincount(minlength=30) / count, logits[0].softmax(0), atol=1e-3, rtol=0)


def test_own_samples_are_seeded_by_sequence_and_stored(job, tmp_path):
    plan, store = Plan(load_job(job(calibration={"data": "self", "length": 48}))), Store(str(tmp_path / "s"))
    store.create()
    with store.exclusive(), Engine(plan.job.cluster, store, Progress()) as engine:
        (many,) = own_samples(plan, engine, store, "m", make_tokenizer(), [range(8)])
        first, none, few = own_samples(
            plan, engine, store, "m", make_tokenizer(), [range(3), range(0), range(6, 8)]
        )
    assert (many.shape, many.dtype) == ((8, 48), torch.int32)
    assert (many[:, 0] == 1).all()
    assert (many[:, :-1] == 2).any()  # it went on past the end of a text
    assert torch.equal(many[[0, 1, 2, 6, 7]], torch.cat([first, none, few]))
    assert torch.equal(own_samples(plan, None, store, "m", make_tokenizer(), [range(6, 8)])[0], few)


@pytest.mark.parametrize("text", ["named", "held-out", "self"])
def test_a_job_is_evaluated_as_its_report_was(job, llama, corpus, tmp_path, text):
    fields = job(method="svd", keep=[0.5, 0.7] if text == "named" else 0.6)
    fields["evaluation"] = {"samples": 2, "data": [str(corpus)] if text == "named" else []}
    fields["calibration"] |= {"data": "self"} if text == "self" else {}
    path = write_job(tmp_path / "job.yaml", fields)
    assert "run the job first" in invoke("eval", path).stderr
    reports, results = rankfold.run(path), output("eval", path, "--reference", llama)
    for report, result in zip(reports, results if text == "named" else [results], strict=True):
        ((name, quality),) = report.perplexity.items()
        assert result["model"] == report.output
        assert result["perplexity"] == {name: pytest.approx(quality.compressed, rel=1e-5)}
        assert result["reference_perplexity"] == {name: pytest.approx(quality.dense, rel=1e-5)}


def test_text_and_tasks_are_scored_together(llama, corpus, tmp_path):
    (tmp_path / "lambada_openai.jsonl").write_text(
        "\n".join(json.dumps({"text": words(6, n)}) for n in range(3))
    )
    args = [
        "eval",
        llama,
        "--data",
        corpus,
        "--samples",
        1,
        "--tasks",
        "lambada_openai",
        "--task-data",
        tmp_path,
    ]
    result = output(*args)
    assert list(result) == ["perplexity", "tasks", "task_items"]
    table = invoke(*args).stdout
    assert f"{result['perplexity'][str(corpus)]:.4f}" in table
    assert f"{result['tasks']['lambada_openai']['perplexity']:.4f}" in table


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("generate", "give --prompt"),
        ("generate --prompts {tmp}/none.txt", "cannot read"),
        ("generate --prompts {tmp}/piqa.jsonl", "line 1 of"),
        ("generate --prompts {tmp}/chat.jsonl", "need a chat template"),
        ("generate --prompts {tmp}/long.txt", "fill the model's context"),
        ("generate --prompt w1 --top-k 3", "--temperature"),
        ("generate --prompt w1 --temperature inf", "finite"),
        ("generate --prompt w1 --memory 100MB", "allow at least"),
        ("eval", "nothing to measure"),
        ("eval --data {corpus} --memory 100MB", "a worker needs"),
        ("eval --data {corpus} --limit 3", "give --tasks"),
        ("eval --data {corpus} --reference {tmp}/wider", "another vocabulary"),
        ("eval --tasks piqa --samples 2", "give --data"),
        ("eval --data {corpus} --no-chat", "give --tasks"),
        ("eval --tasks {tmp}/none.yaml", "no task file"),
        ("eval --tasks piqe --task-data {tmp}", "did you mean `piqa`"),
        ("eval --tasks piqa --task-data {tmp}", "needs the fields goal"),
        ("eval --tasks gsm8k --task-data {tmp}", "holds no gsm8k_test.jsonl"),
    ],
)
def test_bad_input_is_refused_in_words(llama, corpus, tmp_path, args, message):
    (tmp_path / "piqa.jsonl").write_text('{"goal": "w1"}')
    (tmp_path / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "w1"}]}')
    (tmp_path / "long.txt").write_text(words(300))
    if "wider" in args:
        save_model(tmp_path / "wider", vocab_size=160)
    command, *options = (arg.format(tmp=tmp_path, corpus=corpus) for arg in args.split())
    result = invoke(command, llama, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_tasks_name_the_extra_that_they_need(llama, monkeypatch):
    monkeypatch.setattr(tasks, "find_spec", lambda name: None)
    assert "`tasks` extra" in invoke("eval", llama, "--tasks", "piqa").stderr


def test_layers_that_share_keys_are_refused(tmp_path):
    model = save_model(tmp_path, num_kv_shared_layers=1)
    assert "share keys and values" in invoke("generate", model, "--prompt", "w1").stderr
