"""What results are checked against before they are timed."""

import torch

from benchmarks.forward import Forward
from benchmarks.models import Model

_MOST_ERROR = 0.03  # of a row's norm. Rounding to bfloat16 costs 0.002 each time.
_MOST_REGRET = 0.5  # in deviations of the logits. A token taken blindly has about 3.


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
