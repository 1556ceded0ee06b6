"""What results are checked against before they are timed."""

from collections.abc import Sequence

import torch

from benchmarks.forward import Forward
from benchmarks.models import Model

_MOST_ERROR = 0.03  # of a row's norm. Rounding to bfloat16 costs 0.002 each time.
_MOST_REGRET = 0.5  # in deviations of the logits. A token taken blindly has about 3.
# Of sampled tokens' mean score, in the same deviations. Blind tokens have 1.4, and greedy ones 1.8.
_MOST_BIAS = 0.1
_CHANCE = 4.5  # standard errors beyond that, which right tokens pass once in 150,000 checks


class WrongResult(Exception):
    pass


def check_rows(result: torch.Tensor, expected: torch.Tensor) -> None:
    error = ((result.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    if not error <= _MOST_ERROR:
        raise WrongResult(f"a row is off by {error:.3g} of its norm")


def check_greedy(model: Model, ids: list[int], chosen: list[int]) -> None:
    """`chosen` has the token that was taken after each of the last ids.

    Rounding may settle a near tie either way, so a token counts by how far it is behind.
    """
    scores = Forward(model).logits(ids, last=len(chosen))
    behind = scores.amax(1) - scores.gather(1, torch.tensor(chosen)[:, None])[:, 0]
    regret = (behind / scores.std(1)).mean().item()
    if not regret <= _MOST_REGRET:
        raise WrongResult(f"the tokens are {regret:.3g} deviations behind the reference's best")


def check_sampled(
    model: Model, pairs: Sequence[tuple[list[int], list[int]]], temperature: float, top_p: float
) -> None:
    """Each pair is a prompt and its answer.

    No sampled token is wrong by itself. But on average the tokens must score what draws from the
    reference's own distribution would, in each answer and over all of them.
    """
    forward, errors, variances = Forward(model), [], []
    for prompt, answer in pairs:
        scores = forward.logits(prompt + answer[:-1], last=len(answer))
        ranked = scores.sort(descending=True).values
        chances = (ranked / temperature).softmax(1)
        chances *= chances.cumsum(1) - chances < top_p
        chances /= chances.sum(1, keepdim=True)
        expected, deviation = (chances * ranked).sum(1, keepdim=True), scores.std(1, keepdim=True)
        errors.append((scores.gather(1, torch.tensor(answer)[:, None]) - expected) / deviation)
        variances.append((chances * ((ranked - expected) / deviation) ** 2).sum(1))
    pooled = torch.cat(errors), torch.cat(variances)
    for error, variance in *zip(errors, variances, strict=True), pooled:
        bias, standard_error = error.mean().item(), variance.sum().sqrt().item() / len(error)
        if not abs(bias) <= _MOST_BIAS + _CHANCE * standard_error:
            raise WrongResult(f"sampled tokens score {bias:+.3g} deviations beside the reference's")
