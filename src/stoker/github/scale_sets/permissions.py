"""The least that an App needs for scale sets, and for their options."""

from stoker.github.app import Permissions

ORGANISATION_PERMISSIONS = {"organization_self_hosted_runners": "write"}
REPOSITORY_PERMISSIONS = {"administration": "write"}
RERUN_PERMISSIONS = {"actions": "write"}
COMMENT_PERMISSIONS = {"pull-requests": "write"}


def option_permissions(rerun_lost: bool, comment: bool) -> Permissions:
    return (RERUN_PERMISSIONS if rerun_lost else {}) | (COMMENT_PERMISSIONS if comment else {})
