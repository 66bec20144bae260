"""Task scores before and after, in a job and in `eval`, and the gate on KL."""

import json
import shutil
import statistics

import pytest
from support.tiny import make_tokenizer, words, write_job
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.cluster import submission
from rankfold.cluster.job_status import in_store
from rankfold.config.job_file import load_job
from rankfold.inference import adapter
from rankfold.inference.tasks import Tasks

TEMPLATE = (
    "<s> {% for m in messages %}{{ 'w7' if m.role == 'user' else 'w8' }} {{ m.content }} {% endfor %}w8 "
)


def invoke(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


@pytest.fixture(scope="module")
def chat(llama, tmp_path_factory):
    folder, tokenizer = shutil.copytree(llama, tmp_path_factory.mktemp("chat") / "model"), make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def items(tmp_path):
    rows = [
        {"goal": words(5, n), "sol1": words(2, 100 + n), "sol2": words(2, 200 + n), "label": n % 2}
        for n in range(20)
    ]
    (tmp_path / "items").mkdir()
    (tmp_path / "items/piqa.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "items"


def harness_own(folder, items):
    """Each item's `acc`, from the harness's own model class."""
    from lm_eval.evaluator import evaluate
    from lm_eval.models.huggingface import HFLM

    model = HFLM(rankfold.load(folder), tokenizer=make_tokenizer(), batch_size=8)
    model.tokenizer.chat_template = TEMPLATE
    results = evaluate(model, Tasks(["piqa"], items).loaded, limit=16, apply_chat_template=True)
    return [sample["acc"] for sample in results["samples"]["piqa"]]


def test_a_job_scores_tasks_as_the_harness_does_and_keeps_the_answers(
    job, chat, items, tmp_path, monkeypatch
):
    evaluation = {"samples": 1, "tasks": "piqa", "task_data": str(items), "task_limit": 16}
    path = write_job(tmp_path / "job.yaml", job(model=chat, method="svd", keep=0.3, evaluation=evaluation))
    (report,) = rankfold.run(path)

    before, after = (harness_own(folder, items) for folder in (chat, report.output))
    changes = [new - old for old, new in zip(before, after, strict=True)]
    task, score = report.tasks["piqa"], report.tasks["piqa"].scores["acc"]
    assert (task.items, task.chat) == (16, True) and any(changes)
    expected = [statistics.mean(before), statistics.mean(after)]
    expected += [statistics.stdev(values) / 4 for values in (before, after, changes)]
    assert list(score.model_dump().values()) == pytest.approx(expected)

    result = json.loads(invoke("eval", path, "--reference", chat, "--json").stdout)
    found = [result[side]["piqa"]["acc"] for side in ("reference_tasks", "tasks", "task_changes")]
    assert found == pytest.approx([score.dense, score.compressed, score.change])
    assert result["task_changes"]["piqa"]["acc_stderr"] == pytest.approx(score.change_stderr)

    asked, likelihoods = [], adapter.likelihoods
    monkeypatch.setattr(adapter, "likelihoods", lambda *args: asked.append(args[-1]) or likelihoods(*args))
    assert rankfold.run(path)[0].tasks == report.tasks and not asked
    assert not rankfold.run(load_job(path, ["evaluation.chat=false"]))[0].tasks["piqa"].chat
    assert len(asked) == 2


def test_a_reference_must_be_asked_in_the_same_way(llama, chat, items):
    args = ["eval", chat, "--reference", llama, "--tasks", "piqa", "--task-data", items]
    assert "give --no-chat" in invoke(*args).stderr
    table = invoke(*args, "--no-chat").stdout
    assert "piqa: 20 items\n" in table and "+0.0000 ± 0" in table


@pytest.mark.parametrize(
    ("evaluation", "message"),
    [
        ({"tasks": ["piqe"], "task_data": "."}, "did you mean `piqa`"),
        ({"task_limit": 3}, "name some in `tasks`"),
        ({"max_kl": 0}, "evaluation.max_kl"),
    ],
)
def test_a_bad_evaluation_is_refused_before_any_work(job, tmp_path, evaluation, message):
    with pytest.raises(rankfold.InputError, match=message):
        rankfold.run(job(evaluation=evaluation))
    assert not list(tmp_path.iterdir())


def test_the_gate_fails_the_job_and_keeps_every_output(job, tmp_path):
    fields = job(method="svd", keep=[0.3, 1.0], evaluation={"samples": 1, "max_kl": 1e-4})
    path = write_job(tmp_path / "job.yaml", fields)
    result = invoke("run", path, "--json")
    bad, good = json.loads(result.stdout)
    assert result.exit_code == 1 and f"error: evaluation.max_kl: {bad['output']}: the KL on" in result.stderr
    assert good["output"] not in result.stderr.splitlines()[-1]
    assert in_store(load_job(path), "job").state == "failed"
    cards = [(tmp_path / f"out/keep-{keep}/README.md").read_text() for keep in (0.3, 1.0)]
    assert "Failed its gate" in cards[0] and "passes its gate" in cards[1]
    rankfold.load(bad["output"])

    assert invoke("run", path, "evaluation.max_kl=100").exit_code == 0
    assert "passes its gate" in (tmp_path / "out/keep-0.3/README.md").read_text()


def test_submit_ships_the_items(job, items, tmp_path):
    fields = job(evaluation={"tasks": "piqa", "task_data": str(items)})
    shipped = submission._ship_data(load_job(fields), tmp_path / "package").evaluation.task_data
    assert shipped.startswith("./") and (tmp_path / "package" / shipped / "piqa.jsonl").is_file()
