"""GitHub's real runner, started by the service in each kind of pool."""

import pytest
from support.real_runner import RUNNER, needs_real_runner
from support.scale_sets import closed_github, workflow
from support.scale_sets_checks import places_with_credentials, scale_set, settle, stored_jobs
