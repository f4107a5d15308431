"""One SSH host, whose gateway is reached by logging in."""

from pathlib import Path

from stoker.pools.base.gateway_client import GatewayClient
from stoker.pools.ssh.login import SshAddress, SshLogin
from stoker.transport import streams


class SshHost(GatewayClient):
    def __init__(self, address: SshAddress, home: Path, patience: float) -> None:
        super().__init__(address.destination, home, patience)
        self._address = address

    def _new_login(self, ended_logins: int) -> SshLogin:
        options = []
        # A master connection of the user's may be the only way in, or may have died unnoticed with the last login.
        if ended_logins % 2:
            options.append("-oControlPath=none")
        if ended_logins:
            options.append(f"-oConnectTimeout={max(3, round(streams.silence_limit(self._patience) / 2))}")
        return SshLogin(self._address, *options)
