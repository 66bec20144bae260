"""Commands that run a checkpoint on the workers."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from rankfold.cli.common import (
    Address,
    AsJson,
    Device,
    Memory,
    Model,
    Trust,
    Workers,
    import_libraries,
    reported,
    show,
)
from rankfold.errors import InputError, plain


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def evaluate(
    model: Annotated[
        str, typer.Argument(help="A hub id or a folder, or a job file for its outputs.", show_default=False)
    ],
    data: Annotated[list[str] | None, typer.Option(help="Text or image questions; may be repeated.")] = None,
    length: Annotated[int | None, typer.Option(min=2, help="Default: 2048, or the model's context.")] = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help="Score the first N windows. Default: all.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(help="A model to compare with: adds KL, and its task scores.")
    ] = None,
    tasks: Annotated[
        list[str] | None, typer.Option(help="lm-evaluation-harness tasks or task files, with commas between.")
    ] = None,
    task_data: Annotated[Path | None, typer.Option(help="Read the tasks' items from this folder.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score the first N items of each task.")] = None,
    chat: Annotated[
        bool | None, typer.Option(help="Ask tasks through the chat template. Default: where there is one.")
    ] = None,
    workers: Workers = None,
    address: Address = None,
    device: Device = None,
    memory: Memory = None,
    trust_remote_code: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Measure perplexity, KL from a reference and task scores, one layer at a time."""
    with reported():
        from rankfold.config.job import Cluster
        from rankfold.config.job_file import checked, load_job
        from rankfold.config.sources import Evaluation

        names = [name.strip() for group in tasks or () for name in group.split(",") if name.strip()]
        placing = _given(workers=workers, address=address, device=device, memory=memory)
        cluster, sizes = checked(Cluster, placing), _given(length=length, samples=samples)
        asking = _given(
            tasks=names or None, task_data=task_data and str(task_data), task_limit=limit, chat=chat
        )
        job, text, stated = None, list[Any](data or ()), {}
        if model.endswith((".yaml", ".yml")):
            fields = load_job(model).model_dump()
            fields["cluster"] |= placing
            fields["trust_remote_code"] |= trust_remote_code
            fields["evaluation"] = fields["evaluation"] and fields["evaluation"] | sizes
            job = load_job(fields)
            trust_remote_code = job.trust_remote_code
            if job.evaluation:
                text, samples = text or job.evaluation.sources, job.evaluation.samples
                stated = job.evaluation.model_dump(include={"tasks", "task_data", "task_limit", "chat"})
            length = length or (job.evaluation and job.evaluation.length) or job.calibration.length
        if asking and not (names or stated.get("tasks")):
            raise InputError(
                "--task-data, --limit and --no-chat apply to tasks; give --tasks, or --samples for text"
            )
        evaluation = checked(Evaluation, stated | asking)
        if not (text or (job and job.evaluation)):
            if sizes:
                raise InputError("--length and --samples apply to text; give --data")
            if not names:
                raise InputError("nothing to measure; give --data FILE, --tasks NAME, or both")

        import_libraries()
        from rankfold.coordinator.eval_command import EvalRequest, score_checkpoint, score_job
        from rankfold.inference.model_handle import ModelHandle
        from rankfold.inference.tasks import Tasks
        from rankfold.reporting.eval_summary import summarise_eval

        loaded = Tasks.of(evaluation)
        other = ModelHandle(reference, trust_remote_code) if reference else None
        request = EvalRequest(text, length, samples, other, loaded)
        results = (
            score_job(job, request)
            if job
            else [score_checkpoint(ModelHandle(model, trust_remote_code), request, cluster)]
        )
        several = job is not None and job.outputs != [job.output]
        show(as_json, results if several else results[0], *map(summarise_eval, results))


def generate(
    model: Model,
    prompt: Annotated[list[str] | None, typer.Option(help="May be given several times.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A file with one prompt a line: text, or .jsonl.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to write for a prompt.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample from the K likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Sample from this much of the mass.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, help="Of the sampling.")] = 0,
    chat: Annotated[bool, typer.Option(help="Apply the model's chat template, where it has one.")] = True,
    workers: Workers = None,
    address: Address = None,
    device: Device = None,
    memory: Memory = None,
    trust_remote_code: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Write text after each prompt, with the layers split across the workers."""
    with reported():
        from rankfold.config.job import Cluster
        from rankfold.config.job_file import checked

        cluster = checked(Cluster, _given(workers=workers, address=address, device=device, memory=memory))
        if not prompt and not prompts:
            raise InputError("nothing to continue; give --prompt TEXT or --prompts FILE")
        if not math.isfinite(temperature + top_p):
            raise InputError("--temperature and --top-p must be finite numbers")
        if not temperature and (top_k or top_p < 1):
            raise InputError("--top-k and --top-p apply to sampling; give a --temperature above 0")

        import_libraries()
        from rankfold.inference.completion import complete, read_prompts
        from rankfold.inference.model_handle import ModelHandle, start_engine
        from rankfold.workers.stages.generate import Sampling

        questions = [*(prompt or ()), *(read_prompts(prompts) if prompts else ())]
        handle, sampling = ModelHandle(model, trust_remote_code), Sampling(temperature, top_k, top_p, seed)
        with start_engine(cluster) as engine:
            completions = complete(engine, handle, questions, max_new_tokens, sampling, chat)
        if as_json:
            show(True, [asdict(completion) for completion in completions])
            return
        for number, completion in enumerate(completions, 1):
            heading = f"--- prompt {number} ---\n" if len(completions) > 1 else ""
            typer.echo(plain(heading + completion.text))
