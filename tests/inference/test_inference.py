"""Scoring and generation against transformers, in process and on two workers."""

import json
import random
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from support.forked import forked
from support.tiny import WORDS, make_tokenizer, random_tokens, save_model, words, write_corpus
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM

import rankfold
from rankfold.cluster.engine import Engine
from rankfold.config.job import Cluster
from rankfold.coordinator.eval_command import EvalRequest, measure
from rankfold.data.sequences import Sequences
from rankfold.errors import WorkerLostError
from rankfold.inference import generation
from rankfold.inference.completion import complete
from rankfold.inference.generation import Prompt, generate
from rankfold.inference.model_handle import ModelHandle
from rankfold.inference.placement import place
from rankfold.inference.scoring import likelihoods, score
from rankfold.inference.tasks import Tasks
from rankfold.reporting.progress import Progress
from rankfold.workers.stages.generate import Sampling

# Tied random models repeat their last token whatever came before, which would hide a wrong cache.
UNTIED = {"tie_word_embeddings": False}
FAMILIES = {
    "llama": {"num_hidden_layers": 3, "tie_word_embeddings": True, "initializer_range": 0.3},
    "gpt2": UNTIED,
    "gpt_neox": {},
    "qwen3": {},
    "gemma2": UNTIED | {"sliding_window": 6},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
COMPRESSED = ["svd-llm", "ftc"]
QUESTIONS = [words(count, seed=count) for count in (2, 11, 1, 7, 4)]


@pytest.fixture(scope="module", params=[1, 2], ids=["one-worker", "two-workers"])
def engine(request):
    workers = forked(request.param) if request.param > 1 else nullcontext()
    with Engine(Cluster(device="cpu"), None, Progress()) as engine:
        with workers:
            assert engine.pool.size == request.param
        yield engine


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By family or method: the checkpoint as we read it, and as transformers does."""
    made = {}

    def get(name):
        if name in made:
            return made[name]
        root = tmp_path_factory.mktemp(name)
        if name in FAMILIES:
            folder = save_model(root, name, **FAMILIES[name])
            whole = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        else:
            folder, source = root / "out", str(get("qwen3")[0].checkpoint.source.folder)
            calibration = {"data": str(write_corpus(root / "text.txt")), "samples": 4, "length": 48}
            fields = {"model": source, "output": str(folder), "keep": 0.6, "method": name}
            rankfold.run(fields | {"calibration": calibration, "evaluation": None})
            whole = rankfold.load(folder)
        return made.setdefault(name, (ModelHandle(str(folder)), whole))

    return get


def arrange(monkeypatch, chunk_tokens=None, **changes):
    def placed(*args):
        placement = replace(place(*args), **changes)
        limits = [
            replace(x, micro_batch_tokens=chunk_tokens or x.micro_batch_tokens) for x in placement.limits
        ]
        return replace(placement, limits=limits)

    monkeypatch.setattr(generation, "place", placed)


def corpora():
    return {"a": Sequences(random_tokens(3, 40, 1).int()), "b": Sequences(random_tokens(2, 40, 2).int())}


@torch.no_grad()
def predictions(model, windows):
    return model(windows.long()).logits[:, :-1].flatten(0, 1).log_softmax(-1)


def perplexity(model, windows):
    return float(cross_entropy(predictions(model, windows), windows[:, 1:].flatten().long()).exp())


@pytest.mark.parametrize("name", [*FAMILIES, *COMPRESSED])
def test_perplexity_equals_transformers(engine, models, name):
    handle, whole = models(name)
    scores = score(engine, handle.checkpoint, handle.structure, corpora())
    for corpus, windows in corpora().items():
        assert scores[corpus].perplexity == pytest.approx(perplexity(whole, windows.tokens), rel=1e-4)


@pytest.mark.parametrize(("name", "other"), [("svd-llm", "qwen3"), ("gpt2", "llama")])
def test_kl_and_agreement_equal_a_direct_computation(engine, models, name, other):
    (handle, whole), (reference, whole_reference) = models(name), models(other)
    result = measure(engine, handle, EvalRequest(reference=reference), corpora())
    for corpus, sequences in corpora().items():
        windows = sequences.tokens
        log_q, log_p = predictions(whole, windows), predictions(whole_reference, windows)
        by_window = (log_p.exp() * (log_p - log_q)).sum(-1).view(len(windows), -1).mean(1)
        expected = {
            "perplexity": perplexity(whole, windows),
            "reference_perplexity": perplexity(whole_reference, windows),
            "kl": float(kl_div(log_q, log_p, log_target=True, reduction="batchmean")),
            "kl_stderr": float(by_window.std()) / len(windows) ** 0.5,
            "top1_agreement": float((log_q.argmax(-1) == log_p.argmax(-1)).float().mean()),
        }
        assert {key: result[key][corpus] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_requests_of_many_lengths_score_as_they_do_alone(engine, models, name):
    handle, whole = models(name)
    lengths = [2, *range(250, 5, -4)]
    requests = [(tuple(random_tokens(1, n, n)[0].tolist()), 1 + n // 3) for n in lengths]
    likeliest = int(predictions(whole, torch.tensor([[5, 6, 0]]))[-1].argmax())
    requests += [((5, 6, likeliest), 1), ((5, 6, likeliest ^ 1), 1), ((5, 6), 0)]
    scores = likelihoods(engine, handle.checkpoint, handle.structure, requests)
    assert [greedy for _, greedy in scores[-3:]] == [True, False, True]
    for (tokens, count), (found, _) in zip(requests, scores, strict=True):
        ids = torch.tensor([tokens])
        each = predictions(whole, ids).gather(1, ids[:, 1:].T)
        assert found == pytest.approx(float(each[len(each) - count :].sum()), rel=1e-4)


def greedy(model, questions, new_tokens, ends):
    inputs = make_tokenizer()(questions, padding=True, padding_side="left", return_tensors="pt")
    output = model.generate(
        inputs.input_ids, attention_mask=inputs.attention_mask, max_new_tokens=new_tokens, eos_token_id=ends
    )
    rows = output[:, inputs.input_ids.shape[1] :].tolist()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in ends), None)] for row in rows]


@pytest.mark.parametrize("streamed", [False, True], ids=["resident", "streamed"])
@pytest.mark.parametrize("name", [*FAMILIES, *COMPRESSED])
def test_greedy_text_equals_transformers(engine, models, monkeypatch, name, streamed):
    handle, whole = models(name)
    # Sequences end at different times, and so leave their batch.
    ends = [2, greedy(whole, QUESTIONS[:1], 3, [2])[0][-1]]
    monkeypatch.setattr(handle, "end_tokens", frozenset(ends))
    if streamed:
        held = {1} if name == "llama" else set()
        arrange(monkeypatch, chunk_tokens=15, held=held, outer_held=False, rows=5, batches=1)
    completions = complete(engine, handle, QUESTIONS, 9, Sampling())
    assert [completion.tokens for completion in completions] == greedy(whole, QUESTIONS, 9, ends)
    assert {completion.finish for completion in completions} == {"eos", "length"}


@torch.no_grad()
def sampled(model, prompt, seed):
    tokens = list(prompt.tokens)
    for draw in np.random.default_rng([seed, prompt.number, 1]).random(1 + prompt.new_tokens)[1:]:
        mass = model(torch.tensor([tokens])).logits[0, -1].softmax(-1).cumsum(-1)
        tokens.append(int((mass < draw).sum()))
    return tokens[len(prompt.tokens) :]


@pytest.mark.parametrize("rows", [1, 3])
def test_samples_depend_on_neither_workers_nor_batches(engine, models, monkeypatch, rows):
    handle, whole = models("qwen3")
    prompts = [Prompt(10 + n, [1, *range(5, 5 + n)], 3 + n) for n in range(4)]
    arrange(monkeypatch, rows=rows)
    written = generate(engine, handle.checkpoint, handle.structure, prompts, Sampling(1.0, seed=7))
    assert written == [sampled(whole, prompt, 7) for prompt in prompts]


def test_generation_goes_on_after_a_failure(engine, models, monkeypatch):
    handle, _ = models("qwen3")
    prompts = [Prompt(n, [1, 5 + n], 4) for n in range(3)]
    arguments, calls = (engine, handle.checkpoint, handle.structure, prompts, Sampling(1.0)), []

    def fail_once(tokens):
        calls.append(tokens)
        if len(calls) == 5:
            raise WorkerLostError("a worker was lost")
        return False

    arrange(monkeypatch, rows=1, batches=1)
    assert generate(*arguments, fail_once) == generate(*arguments)
    assert len(calls) == 3 * 3 + 2  # the first batch was not written again


def write_tasks(folder):
    """Items for a task of each kind of request. Returns the tasks' names."""
    rng = random.Random(0)

    def text(most):
        return words(rng.randint(1, most), rng.random())

    def options():
        return {"text": [text(3) for _ in range(3)], "label": list("ABC")}

    items = {
        "arc_easy_test": lambda: {"question": text(9), "choices": options(), "answerKey": rng.choice("ABC")},
        "winogrande_dev": lambda: (
            {"sentence": f"{text(5)} _ {text(4)}", "option1": text(1), "option2": text(2), "answer": "1"}
        ),
        "hellaswag": lambda: {"query": text(9), "choices": options()["text"], "gold": 1},
        # Some are longer than the model's context.
        "lambada_openai_test": lambda: {"text": f"{text(400)} {text(1)}"},
    }
    for name, item in items.items():
        (folder / f"{name}.jsonl").write_text("\n".join(json.dumps(item()) for _ in range(6)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(folder / "lambada_openai_test.jsonl")},
            "cache_dir": str(folder / "cache"),
        },
        "test_split": "test",
        "doc_to_target": "{{text}}",
    }
    own = {
        "rolling": {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "metric_list": [{"metric": "bits_per_byte"}],
        },
        "writing": {
            "output_type": "generate_until",
            "num_fewshot": 2,
            "fewshot_split": "test",
            "doc_to_text": "{{text}}",
            "generation_kwargs": {"until": WORDS[20:40], "max_gen_toks": 8, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, fields in own.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | shared | fields))
    return [
        "arc_easy",
        "winogrande",
        "hellaswag",
        "lambada_openai",
        *(f"{folder}/{name}.yaml" for name in own),
    ]


def test_task_scores_equal_the_harness_own(engine, models, tmp_path, monkeypatch):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    handle, whole = models("qwen3")
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it would run pip
    names = write_tasks(tmp_path)
    tasks, theirs = (Tasks(names, tmp_path, limit=5) for _ in range(2))
    scores = tasks.score(engine, handle)
    model = HFLM(whole, tokenizer=make_tokenizer(), batch_size=2)
    options = {"limit": 5, "bootstrap_iters": 0, "task_manager": TaskManager(include_defaults=False)}
    results = simple_evaluate(model, tasks=list(theirs.loaded["tasks"].values()), **options)

    assert scores.keys() == results["results"].keys()
    for name, metrics in results["results"].items():
        expected = {
            key[:-5]: v for key, v in metrics.items() if key.endswith(",none") and "stderr" not in key
        }
        assert expected
        assert {key: scores[name].metrics[key].value for key in expected} == pytest.approx(expected, rel=1e-4)
    texts = [
        [(item.args[0], *item.resps) for item in t.loaded["tasks"]["writing"].instances]
        for t in (tasks, theirs)
    ]
    assert texts[0] == texts[1]
    assert len({len(text.split()) for _, text in texts[0]}) > 1
