"""The life cycle of a launch under an agent, as the engine sees it. No I/O.

A launch begins without an agent. The first agent that connects is given the job, and no other can have it afterwards,
so the job cannot run twice unnoticed. The connection may be lost and made again any number of times. An engine that
restarts finds the launch in RESUMING.

A cancel ends a launch at once only if no agent has the job. Otherwise it is sent to the agent, which answers by
releasing the job. A forced cancel does not wait for an agent that has disconnected. It does wait in RESUMING, since
this engine has not yet tried to reach that agent, which would otherwise never hear of the cancel.

An event that the table does not list for a state leaves that state unchanged. A state without a row is final: the
pool's backend cleans up, and then the engine is sent exactly one `Released`.
"""

from enum import Enum, auto

from stoker.pools.pool import LaunchState


class State(Enum):
    AWAITING_AGENT = auto()
    """The backend is finding a machine and starting an agent."""
    CONNECTED = auto()
    DISCONNECTED = auto()
    RESUMING = auto()
    """An agent has the job from an earlier engine, and has not yet connected to this one."""

    RELEASED = auto()
    """The agent reported that the job has ended and has been cleaned up."""
    CANCELLED = auto()
    REQUEUED = auto()
    """The job never started, and the engine is to launch it again."""
    TIMED_OUT = auto()
    UNREADABLE = auto()
    ABANDONED = auto()
    """The backend could not start an agent, or knows that the agent is gone."""


class Event(Enum):
    CONNECT = auto()
    DISCONNECT = auto()
    RELEASE = auto()
    CANCEL = auto()
    FORCE_CANCEL = auto()
    RECALL = auto()
    """The admission queue wants the job back. Once an agent has it, the agent decides."""
    WITHDRAW = auto()
    """After a forced cancel, the agent connects and turns out never to have received the job."""
    OUTDATED_AGENT = auto()
    """An agent that has not received the job speaks a protocol too old to read it."""
    TIMEOUT = auto()
    """The agent has been silent for the pool's patience."""
    BAD_MESSAGE = auto()
    BACKEND_DONE = auto()


_ALWAYS = {
    Event.CONNECT: State.CONNECTED,
    Event.OUTDATED_AGENT: State.REQUEUED,
    Event.BAD_MESSAGE: State.UNREADABLE,
    Event.BACKEND_DONE: State.ABANDONED,
}
_WITH_AGENT = _ALWAYS | {Event.WITHDRAW: State.CANCELLED, Event.TIMEOUT: State.TIMED_OUT}

TRANSITIONS: dict[State, dict[Event, State]] = {
    State.AWAITING_AGENT: _ALWAYS
    | {Event.CANCEL: State.CANCELLED, Event.FORCE_CANCEL: State.CANCELLED, Event.RECALL: State.REQUEUED},
    State.CONNECTED: _WITH_AGENT | {Event.DISCONNECT: State.DISCONNECTED, Event.RELEASE: State.RELEASED},
    State.DISCONNECTED: _WITH_AGENT | {Event.FORCE_CANCEL: State.CANCELLED},
    State.RESUMING: _WITH_AGENT,
}


def initial_state(stored: LaunchState) -> State:
    if stored.released:
        return State.RELEASED
    return State.RESUMING if stored.agent else State.AWAITING_AGENT


def next_state(state: State, event: Event) -> State:
    return TRANSITIONS.get(state, {}).get(event, state)


def is_final(state: State) -> bool:
    return state not in TRANSITIONS
