"""Text that the model writes itself, as calibration data."""

import numpy as np
import torch
from torch import Tensor

from rankfold.models.loading import load

_BATCH_TOKENS = 32_768


@torch.no_grad()
def sample_windows(
    folder: str, trust_remote_code: bool, start: int, sequences: range, length: int, seed: int
) -> Tensor:
    """Samples at temperature 1 from the whole vocabulary, and goes on past the end of a text."""
    cuda = torch.cuda.is_available()
    model = load(folder, trust_remote_code, dtype="auto" if cuda else torch.float32).to(
        "cuda" if cuda else "cpu"
    )
    windows = []
    for batch in torch.tensor(sequences).split(max(1, _BATCH_TOKENS // length)):
        draws = np.stack(
            [np.random.default_rng([seed, sequence, 1]).random(length) for sequence in batch.tolist()]
        )
        tokens, cache = [torch.full((len(batch), 1), start, device=model.device)], None
        for draw in torch.from_numpy(draws).float().to(model.device).T[1:]:
            output = model(tokens[-1], past_key_values=cache, use_cache=True)
            cache, cumulative = output.past_key_values, output.logits[:, -1].float().softmax(-1).cumsum(-1)
            chosen = torch.searchsorted(cumulative, draw[:, None] * cumulative[:, -1:])
            tokens.append(chosen.clamp_max(cumulative.shape[1] - 1))
        windows.append(torch.cat(tokens, 1).int().cpu())
    return torch.cat(windows)
