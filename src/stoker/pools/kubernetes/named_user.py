"""Switches to a user whom `--user` gives by name. Kubernetes takes only numbers, and only the image knows them.

This file is sent as text to a pod that has only Python, so it may use only the standard library.
"""

import grp
import os
import pwd
import sys

CANNOT_SWITCH = 67
"""The exit status if the image has no such user or group, or the pod may not change its user."""


def switch_user(given: str) -> None:
    """Leave root for USER or USER:GROUP. The groups that Kubernetes has added are kept."""
    user, _, group = given.partition(":")
    try:
        uid = int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
        account = next((one for one in pwd.getpwall() if one.pw_uid == uid), None)
        if group:
            groups = [int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid]
        else:
            groups = os.getgrouplist(account.pw_name, account.pw_gid) if account else [0]
        os.setgroups(list({*groups, *filter(None, os.getgroups())}))
        os.setgid(groups[0])
        os.setuid(uid)
    except (KeyError, OSError, OverflowError) as error:
        problem = "the image has no such user or group" if isinstance(error, KeyError) else error
        print(f"cannot run the job with '--user {given}': {problem}", file=sys.stderr)
        sys.exit(CANNOT_SWITCH)
    os.environ["HOME"] = account.pw_dir if account else "/"
