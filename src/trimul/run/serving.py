"""One eager call under `trimul run`: counted, perhaps compared, and then run."""

from collections.abc import Mapping
from typing import Any

import torch

from trimul.dispatch.eager import LATEST
from trimul.dispatch.frugal import Call, run_or_retry
from trimul.run.comparing import Contender, compare
from trimul.run.counting import count_by_plan, find_tally
from trimul.run.ledger import LEDGER


def serve(host: type | str, call: Call) -> torch.Tensor:
    LATEST.plan = None
    try:
        return run_or_retry(call)
    finally:  # Checkpointing cuts a repeated call short, once that has saved its tensors.
        count_by_plan(host, call, LATEST.plan)


def serve_compared(
    host: type | str, call: Call, options: Mapping[str, Any], theirs: Contender
) -> torch.Tensor:
    tally = find_tally(host, call, ", ".join(f"{name}={value!r}" for name, value in options.items()))
    if tally is None:
        return run_or_retry(call)
    LEDGER.count(tally)
    if not tally.tried:
        compare(tally, call, theirs)
    result = run_or_retry(call)

    def count_backward(_gradients: Any) -> None:
        tally.backward_calls += 1

    if result.grad_fn is not None:
        result.grad_fn.register_prehook(count_backward)
    return result
