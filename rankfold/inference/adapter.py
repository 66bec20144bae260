"""The streamed engine as a model of lm-evaluation-harness. It tokenises and truncates as `HFLM` does."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from itertools import islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from rankfold.cluster.digests import model_key
from rankfold.cluster.engine import Engine
from rankfold.data.chat import Chat
from rankfold.data.windows import DEFAULT_LENGTH
from rankfold.errors import InputError
from rankfold.inference.generation import Prompt, Stop, generate
from rankfold.inference.model_handle import ModelHandle
from rankfold.inference.scoring import likelihoods
from rankfold.storage.hashing import artifact_key
from rankfold.storage.store import Artifact
from rankfold.workers.stages.generate import Sampling
from rankfold.workers.stages.score import Likelihood

_NEW_TOKENS = 256
# Settings that we do not implement, at the values where they do nothing.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1.0, "min_p": 0.0}


def _sampling(settings: dict[str, Any]) -> Sampling:
    known = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}
    if unknown := [key for key in settings.keys() - known if settings[key] not in (None, _NEUTRAL.get(key))]:
        raise InputError(f"tasks: the generation setting `{min(unknown)}` is not supported")
    if not settings["do_sample"]:
        return Sampling()
    top_k = max(settings.get("top_k") or 0, 0) or None
    return Sampling(float(settings.get("temperature", 1.0)), top_k, settings.get("top_p") or 1.0)


class StreamedLM(TemplateLM):  # type: ignore[misc]
    def __init__(self, engine: Engine, handle: ModelHandle) -> None:
        super().__init__()
        self._engine, self._handle, self.tokenizer = engine, handle, handle.tokenizer
        self._chat = Chat(self.tokenizer)
        self.max_length = handle.structure.context or DEFAULT_LENGTH
        if self.prefix_token_id is None:
            raise InputError("tasks: the harness needs a tokenizer with a BOS or EOS token")
        self._prefix = self.tokenizer.decode(self.prefix_token_id)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return self._handle.checkpoint.source.name

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        try:
            return self._chat.render(chat_history, **options)
        except InputError as error:
            raise InputError(
                f"tasks: {error}; to do without it, give --no-chat or `evaluation.chat: false`"
            ) from None

    def _stored(self, requests: Any, answer: Callable[[], list[Any]]) -> list[Any]:
        """In a job. The key holds the very tokens, so no change to a task or a template can go unnoticed."""
        if not (store := self._engine.store):
            return answer()
        key = artifact_key("answers", model=model_key(store, self._handle.checkpoint), requests=requests)
        return store.cached(key, lambda: Artifact(facts={"answers": answer()})).facts["answers"]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        special = not string.startswith(self._prefix) if add_special_tokens is None else add_special_tokens
        return self._handle.checked(self.tokenizer.encode(string, add_special_tokens=special, verbose=False))

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **kwargs: Any
    ) -> list[Likelihood]:
        cut = []
        for _, context, continuation in requests:
            if len(continuation) > self.max_length:
                raise InputError(
                    f"tasks: an answer of {len(continuation)} tokens is beyond the model's context of "
                    f"{self.max_length}"
                )
            tokens = (context or [self.prefix_token_id]) + continuation
            cut.append((tuple(tokens[-self.max_length - 1 :]), len(continuation)))
        engine, handle = self._engine, self._handle
        answer = partial(likelihoods, engine, handle.checkpoint, handle.structure, cut)
        return [(total, greedy) for total, greedy in engine.persist(partial(self._stored, cut, answer))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        texts = [
            list(
                get_rolling_token_windows(
                    self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
                )
            )
            for request in requests
        ]
        windows: list[Any] = [(None, *make_disjoint_window(window)) for text in texts for window in text]
        scores = iter(self._loglikelihood_tokens(windows))
        return [sum(score for score, _ in islice(scores, len(text))) for text in texts]

    def _stop(self, until: tuple[str, ...]) -> Stop:
        ends = self._handle.end_tokens
        # No token is shorter than a byte.
        recent = 2 + max((len(text.encode()) for text in until), default=0)

        def stop(tokens: list[int]) -> bool:
            tail = self.tokenizer.decode(tokens[-recent:])
            return tokens[-1] in ends or any(text in tail for text in until if text)

        return stop

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        groups: defaultdict[tuple[Sampling, tuple[str, ...]], list[Prompt]] = defaultdict(list)
        for number, request in enumerate(requests):
            settings = dict(normalize_gen_kwargs(request.args[1], _NEW_TOKENS))
            until = handle_stop_sequences(settings["until"], self.tokenizer.eos_token)
            if (room := self.max_length - settings["max_gen_toks"]) < 1:
                raise InputError(
                    f"tasks: {request.task_name} writes {settings['max_gen_toks']} tokens, which leaves "
                    f"no room for its prompt in the model's context of {self.max_length}"
                )
            tokens = self.tok_encode(request.args[0])[-room:] or [self.prefix_token_id]
            groups[_sampling(settings), tuple(until)].append(Prompt(number, tokens, settings["max_gen_toks"]))

        handle, texts = self._handle, [""] * len(requests)
        for (sampling, stops), prompts in groups.items():
            own = self._engine, handle.checkpoint, handle.structure, prompts, sampling, self._stop(stops)
            asked = [
                [astuple(prompt) for prompt in prompts],
                astuple(sampling),
                stops,
                sorted(handle.end_tokens),
            ]
            written = self._stored(asked, partial(generate, *own))
            for prompt, tokens in zip(prompts, written, strict=True):
                texts[prompt.number] = postprocess_generated_text(
                    handle.text.decode(tokens), list(stops), None
                )
        return texts
