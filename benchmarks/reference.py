"""What results are checked against before they are timed."""

from collections.abc import Sequence

import torch

from benchmarks.forward import Forward
from benchmarks.models import Model

_MOST_ERROR = 0.03  # relative to a row's norm. Each rounding to bfloat16 adds 0.002.
_MOST_REGRET = 0.5  # in standard deviations of the logits. A random token has about 3.
# The bias of sampled tokens' mean logit, in the same unit. Random tokens have 1.4, and greedy 1.8.
_MOST_BIAS = 0.1
_CHANCE = 4.5  # further standard errors, which a correct sampler exceeds once in 150,000 checks


class WrongResult(Exception):
    pass


def check_rows(result: torch.Tensor, expected: torch.Tensor) -> None:
    error = ((result.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    if not error <= _MOST_ERROR:
        raise WrongResult(f"a row is off by {error:.3g} of its norm")


def check_greedy(model: Model, ids: list[int], chosen: list[int]) -> None:
    """`chosen` holds the token that was picked after each of the last `len(chosen)` ids.

    Rounding may settle a near tie either way, so this checks how far each token's logit is below
    the reference's maximum.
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

    No single sampled token can be called wrong. But the tokens' mean logit must match its
    expectation under the reference's distribution, in each answer and over all of them.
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
