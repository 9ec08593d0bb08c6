"""Failures that are shown to the user as a message: what failed, where, and what to do next."""


class Ec2ddpError(Exception):
    """Something could not be done."""

    exit_code = 1


class UsageError(Ec2ddpError):
    """The command line or the config file is wrong."""

    exit_code = 2


class SettingError(UsageError):
    """One setting is wrong. It keeps the key, so that the config file's line can be named."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"--{key.replace('from_run', 'from').replace('_', '-')}: {problem}")
        self.key = key
        self.problem = problem


class DeclinedError(Ec2ddpError):
    """The user said no to a confirmation."""


class TryLaterError(Ec2ddpError):
    """AWS has no machine to give just now, or is itself in trouble."""


class NoCapacityError(TryLaterError):
    """AWS has refused a launch or a start for lack of machines, so nothing of it has billed."""


class NoClusterError(Ec2ddpError):
    """There is no cluster of that name."""


class OutOfReachError(Ec2ddpError):
    """A run could not be followed any longer. For all that is known, it goes on."""


class DamagedError(Ec2ddpError):
    """Something that was stored is there, but cannot be read. That never counts as absent."""


class NewerFormatError(Ec2ddpError):
    """Something was stored by a later release."""


class NodeError(Ec2ddpError):
    """Something failed in the hosts' code, which does not know its host's name."""


class HostError(Ec2ddpError):
    """Something failed on one host."""

    def __init__(self, host: str, problem: str) -> None:
        super().__init__(f"{host}: {problem}")
        self.host = host
        self.problem = problem


class UnreachableError(HostError):
    """A host did not answer, or its connection dropped. Trying again may help."""


class SilentError(UnreachableError):
    """Not even a refusal came from a host. Either it is still booting, or no route leads there."""


class ProxyError(SilentError):
    """The user's SSH proxy has not reached a host, which may still be booting."""


class KeyRefusedError(UnreachableError):
    """A host has answered, and turned the key down. During its first boot that passes."""


class HostKeyError(HostError):
    """A host showed another key than the one remembered for it."""
