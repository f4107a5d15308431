"""Finds the numbers by which CUDA knows a job's NVIDIA GPUs, by asking CUDA itself.

NVML's index is the first guess. It is wrong where CUDA leaves a GPU out, or moves it: one that is lost, forbidden or in
MIG mode. CUDA reads its variables once, so each question needs a process of its own.
"""

import os
import time
from collections.abc import Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from stoker.gpu import visibility
from stoker.gpu.model import Gpu
from stoker.gpu.probe import ProbeProcess, run_in_probe

_DEADLINE = 30.0
_MAX_GPUS = 64

_Numbers = dict[str, int | None]


class _CudaView(Struct, frozen=True):
    """What CUDA shows a process."""

    uuids: list[str] = []
    can_be_asked: bool = True
    fails: bool = False


def _read_cuda_view(numbers: str) -> _CudaView:
    """Start CUDA in this process with CUDA_VISIBLE_DEVICES set to `numbers`, and return what it shows."""
    from stoker.gpu.canary import cuda
    from stoker.gpu.canary.device import UnavailableError, UnusableError

    os.environ.update({visibility.CUDA: numbers, visibility.ORDER: visibility.BUS_ORDER})
    try:
        return _CudaView(cuda.visible_uuids())
    except UnusableError as error:
        return _CudaView(fails=error.status != cuda.NO_DEVICE)
    except UnavailableError:
        return _CudaView(can_be_asked=False)


def _ask_cuda(numbers: str) -> _CudaView:
    return run_in_probe(_CudaView, partial(_read_cuda_view, numbers), _DEADLINE) or _CudaView(fails=True)


def _find_numbers(gpus: Sequence[Gpu]) -> _Numbers:
    """Return CUDA's number for each of these whole GPUs, by UUID. One that CUDA does not show is left out."""
    guessed = {gpu.id: gpu.number for gpu in gpus}
    view = _ask_cuda(",".join(visibility.cuda_names(gpus)))
    if view.uuids == list(guessed) or not view.can_be_asked:  # without CUDA, only NVML's users read the variable
        return guessed
    found: _Numbers = {}
    for number in range(_MAX_GPUS):
        view = _ask_cuda(str(number))
        found |= dict.fromkeys(view.uuids, number)
        is_past_the_last = not view.uuids and not view.fails
        if is_past_the_last or guessed.keys() <= found.keys():
            break
    return found


class CudaNumberSearch:
    """A running search for CUDA's numbers of some GPUs. Call `result` until it gives the GPUs, and then `close`."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._gpus = gpus
        self._deadline = time.monotonic() + _DEADLINE
        numbered = [gpu for gpu in gpus if gpu.number is not None]
        self._child: ProbeProcess[_Numbers] = ProbeProcess(_Numbers, lambda send: send(_find_numbers(numbered)))

    def result(self, timeout: float) -> list[Gpu] | None:
        """Return the GPUs with CUDA's numbers, or None if CUDA has not answered after `timeout` seconds.

        A GPU whose number was not found has none, and so goes by its UUID. Its check then says what is wrong with it.
        """
        answers = self._child.read(min(timeout, self._deadline - time.monotonic()))
        if not answers and not self._child.ended and time.monotonic() < self._deadline:
            return None
        numbers = answers[0] if answers else {}
        return [replace(gpu, number=numbers.get(gpu.id)) for gpu in self._gpus]

    def close(self) -> None:
        self._child.close()
