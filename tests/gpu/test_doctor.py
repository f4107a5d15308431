"""What `stoker doctor` says about GPUs that it cannot lease."""

import os
from contextlib import ExitStack

from stoker.config.labels import GpuRequirements
from stoker.gpu.leasing.leases import Lease
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.states import LeaseHolder


def test_doctor_says_in_words_what_it_would_have_to_wait_for(box, gpus):
    with ExitStack() as cleanup:
        for job, count, is_granted in (("running", 1, True), ("waiting", len(gpus), False)):
            lease = Lease(
                GpuRequest(GpuRequirements(count)), LeaseHolder(job, "ada", os.getpid(), ""), lambda token: True
            )
            cleanup.callback(lease.release, clean=True)
            while (wait := lease.poll()) and wait.kind == "driver":
                pass
            assert (wait is None) == is_granted
        findings = box.stoker("doctor", "--json").json["findings"]
    messages = [finding["message"] for finding in findings if "would have to wait" in finding["message"]]
    assert len(messages) == len(gpus) - 1
    for message in messages:
        assert "it would have to wait for all GPUs: " in message
        assert message.endswith(f"behind 'waiting' (ada, pid {os.getpid()})")
