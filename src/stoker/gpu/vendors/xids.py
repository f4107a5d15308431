"""What NVIDIA's Xid errors mean, and whose fault each is. The kinds follow the actions in NVIDIA's Xid catalogue."""

import re
import time

from stoker.gpu.health.records import APPLICATION, BROKEN, CONTAINED, NOTICE, GpuIncident, IncidentKind
from stoker.gpu.model import Gpu

_NVLINK_5 = range(144, 151)
_RECOVERY_CHANGED = 154
DEPEND_ON_DETAILS = (*_NVLINK_5, _RECOVERY_CHANGED)
"""The number alone does not say whether these are fatal."""
RESET_ACTIONS = (1, 2, 4, 6, 7)
"""Those of the driver's recovery actions that reset the GPU or reboot the machine."""
_LINK_DOWN_WITHOUT_RESET = (38, 40)
"""Sub-codes of Xid 149 that end the job, and for which the catalogue asks for no reset."""

_XIDS: dict[int, tuple[IncidentKind, str]] = {
    11: (APPLICATION, "invalid command stream"),
    13: (APPLICATION, "a kernel raised an exception, such as an access out of range"),
    25: (APPLICATION, "illegal command stream"),
    31: (APPLICATION, "illegal memory access"),
    32: (APPLICATION, "invalid command stream"),
    37: (APPLICATION, "firmware refused a command"),
    43: (APPLICATION, "work was stopped after a software fault"),
    45: (NOTICE, "work was removed after an earlier error or a kill"),
    46: (BROKEN, "the GPU stopped processing"),
    48: (BROKEN, "double-bit ECC error"),
    54: (BROKEN, "auxiliary power is not connected"),
    62: (BROKEN, "a micro-controller halted"),
    63: (NOTICE, "a memory row was marked for remapping"),
    64: (BROKEN, "a memory row could not be remapped"),
    69: (APPLICATION, "illegal graphics command"),
    74: (BROKEN, "NVLink error"),
    79: (BROKEN, "the GPU has fallen off the bus"),
    80: (APPLICATION, "corrupt data was sent to the GPU"),
    92: (NOTICE, "high rate of single-bit ECC errors"),
    94: (CONTAINED, "contained memory error"),
    95: (BROKEN, "uncontained memory error"),
    109: (NOTICE, "a context switch timed out"),  # a kernel that never yields causes it too
    110: (BROKEN, "security fault"),
    119: (BROKEN, "the firmware did not answer"),
    120: (BROKEN, "firmware error"),
    136: (BROKEN, "a link could not be trained"),
    140: (BROKEN, "unrecovered ECC error"),
    143: (BROKEN, "the GPU failed to start"),
    151: (CONTAINED, "key rotation failed"),
    154: (NOTICE, "the driver asks for a recovery action"),
    155: (BROKEN, "an NVLink went down"),
    156: (BROKEN, "a part of the GPU was retired, which needs a reset"),
    158: (BROKEN, "fatal time-out"),
    **dict.fromkeys(_NVLINK_5, (NOTICE, "NVLink error")),
}


def _nvlink_kind(xid: int, details: str) -> IncidentKind:
    """Classify an NVLink Xid by the severity and sub-code in its log line.

    The line reads like `NETIR Fatal XC0 i0 Link 08 (0x004505c6 ...`.
    """
    if not (fatal := re.search(r"(?:^|, )\s*([\w/]+)\s+Fatal\b[^,(]*(?:\((0x[\da-f]+)[^,]*)?$", details)):
        return NOTICE
    sub_code = int(fatal[2] or "0", 16) >> 20 & 0x3F
    is_link_down = xid == 149 and fatal[1].startswith("NETIR_LINK")
    return CONTAINED if is_link_down and sub_code in _LINK_DOWN_WITHOUT_RESET else BROKEN


def to_incident(gpu: Gpu, xid: int, details: str = "", needs_reset: bool = False) -> GpuIncident:
    """Build the incident for an Xid.

    `details` is what follows the number in the kernel's log. NVML gives none, but can tell whether a reset is needed.
    """
    kind, meaning = _XIDS.get(xid, (NOTICE, "see NVIDIA's catalogue of Xid errors"))
    if xid in _NVLINK_5:
        kind = _nvlink_kind(xid, details)
    elif xid == _RECOVERY_CHANGED and (action := re.search(r" to (0x[\da-f]+)", details)):
        needs_reset = int(action[1], 16) in RESET_ACTIONS
    cause, quarantines = BROKEN if needs_reset else kind
    return GpuIncident(gpu.id, time.time(), cause, f"Xid {xid}", meaning, quarantines)
