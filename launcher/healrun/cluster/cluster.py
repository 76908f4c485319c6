"""The supervisor's view of the other nodes. The leader calls methods on every node, by name and with JSON.

A job of one node has no link: it leads, and its calls are plain calls.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..settings import Rendezvous
from ..system.errors import UsageError
from ..system.event_loop import EventLoop
from . import wire
from .node_info import NodeInfo, conflict, free_name, other_arguments

Question = TypeVar("Question")
Answer = TypeVar("Answer")


class LeadershipLost(Exception):
    """This node has stopped leading while it waited for answers."""


@dataclass(frozen=True)
class Call:
    topic: str
    number: int
    value: Any


class Cluster:
    def __init__(
        self, loop: EventLoop, me: NodeInfo, rendezvous: Rendezvous | None, strict: bool, warn: Callable[[str], None]
    ) -> None:
        self.me, self.alone = me, rendezvous is None
        self.leader: str | None = me.id if self.alone else None
        self.term = 0  # rises with each change of leader
        self.gone: dict[str, bool] = {}  # the nodes that were lost, and whether that is proved
        self.troubles: dict[str, str] = {}  # what may be keeping nodes apart
        self.refusal: UsageError | None = None
        self.request: Call | None = None  # only the leader's latest still matters
        self.clock_ahead = 0.0  # of the leader's monotonic clock
        self.on_join: Callable[[NodeInfo], None] = lambda info: None
        self._loop, self._strict, self._warn = loop, strict, warn
        self._infos, self._present = {me.id: me}, {me.id}
        self._expected: list[str] = []  # the nodes that followed the last leader
        self._notes: dict[str, dict[str, Any]] = {}
        self._listeners: dict[str, Callable[[Any], None]] = {}
        self._numbers = itertools.count(1)
        self._awaited, self._answers = 0, dict[str, Any]()
        self._link = wire.open_link(loop, rendezvous, me.id, self._on_message) if rendezvous else None

    @property
    def leading(self) -> bool:
        return self.leader == self.me.id

    @property
    def present(self) -> dict[str, NodeInfo]:
        """Known to the leader only. By --node-rank, and else the leader first and the rest as they came."""
        infos = [info for info in self._infos.values() if info.id in self._present]
        return {info.id: info for info in sorted(infos, key=lambda info: (info.node_rank is None, info.node_rank))}

    @property
    def regrouped(self) -> bool:
        """Whether every node that followed the last leader is here, or lost."""
        return all(node in self._present or node in self.gone for node in self._expected)

    def is_present(self, node: str) -> bool:
        return node in self._present

    def close(self) -> None:
        if self._link:
            self._link.close()

    # What the leader does.

    def ask(
        self,
        method: Callable[[Question], Answer],
        question: Question,
        nodes: Collection[str] | None = None,
        give_up: Callable[[], object] = lambda: False,
    ) -> dict[str, Answer]:
        """Calls the method on every node, this one too. A node that is lost meanwhile gives no answer."""
        asked = [node for node in self.present if nodes is None or node in nodes]
        term, self._answers = self.term, {}
        answers = self._answers
        self._awaited = self._request(method, question, asked)
        mine = {self.me.id: method(question)} if self.me.id in asked else {}
        waiting = set(asked) - {self.me.id}

        def over() -> object:
            waiting.intersection_update(self._present)
            return waiting <= answers.keys() or self.term != term or give_up()

        if waiting:
            self._loop.run_until(over, tick=0.1)
        self.check_term(term)
        every = mine | {node: wire.read_answer(method, answer) for node, answer in answers.items()}
        return {node: every[node] for node in asked if node in every}

    def check_term(self, term: int) -> None:
        if self.term != term or not self.leading:
            raise LeadershipLost

    def order(self, method: Callable[[Question], None], question: Question) -> None:
        """The same, with no wait for the others."""
        self._request(method, question, list(self._present))
        method(question)

    def notes(self, topic: str, kind: type[Answer]) -> dict[str, Answer]:
        """The latest note of each node on a topic."""
        return {node: wire.read(value, kind) for node, value in self._notes.get(topic, {}).items()}

    def set_training(self, assigned: list[str] | None) -> None:
        """Who has ranks from now on; None between attempts."""
        if assigned:
            self._notes.clear()
        if self._link:
            self._link.command(training=bool(assigned), **({"assigned": assigned} if assigned else {}))

    def forget(self, node: str) -> None:
        self._present.discard(node)
        self._infos.pop(node, None)
        self.gone[node] = True

    # What any node does.

    def serve(self, *methods: Callable[[Any], Any]) -> bool:
        """Answers the leader's request, if it is for one of these methods."""
        request, term = self.request, self.term
        method = next((method for method in methods if request and method.__name__ == request.topic), None)
        if not (request and method):
            return False
        self.request = None
        answer = method(wire.read_question(method, request.value))
        if self.term == term:
            self._send("answer", number=request.number, value=answer)
        return True

    def note(self, topic: str, value: Any) -> None:
        """For the leader, which keeps the latest."""
        if not self.leading:
            self._send("note", topic=topic, value=value)

    def listen(self, *methods: Callable[[Any], None]) -> None:
        """They are called from the event loop, so they must not wait."""
        self._listeners.update({method.__name__: method for method in methods})

    def tell(self, method: Callable[[Question], None], news: Question) -> None:
        """Calls the method on every other node."""
        self._send("news", topic=method.__name__, origin=self.me.id, value=news)

    def _request(self, method: Callable[..., Any], question: Any, nodes: list[str]) -> int:
        self.check_term(self.term)
        number = next(self._numbers)
        self._send("request", topic=method.__name__, number=number, to=nodes, value=question)
        return number

    def _send(self, kind: str, **fields: Any) -> None:
        if self._link:
            self._link.command(send={"kind": kind, **fields})

    def _on_message(self, event: dict[str, Any]) -> None:
        node = event.get("node", "")
        match event["kind"]:
            case "address":
                self.me = self._infos[self.me.id] = replace(self.me, host=event["host"])
            case "leading":
                self._change_leader(self.me.id)
                self._expected = event["expected"]
            case "following":
                self._change_leader(None)
            case "heard" if self.leading:
                if node in self._infos:
                    self._admit(self._infos[node])
            case "heard":
                self.leader = node
                self.troubles.clear()
                self._send("hello", card=self.me)
            case "lost":
                self._present.discard(node)
                self.gone[node] = self.gone.get(node) or event["proved"]
                if node == self.leader:
                    self._change_leader(None)
            case "mail":
                self.clock_ahead = event.get("clock_ahead", 0.0)
                for body in event["bodies"]:
                    self._read(node, body)
            case "trouble":
                self.troubles[event["topic"]] = event["text"]
            case "broken":
                self.refusal = UsageError(f"this node cannot reach the others: {event['text']}")
                self._change_leader(None)

    def _change_leader(self, leader: str | None) -> None:
        self.leader, self.term, self.request, self.clock_ahead = leader, self.term + 1, None, 0.0
        self._infos, self._present = {self.me.id: self.me}, {self.me.id}

    def _read(self, sender: str, body: dict[str, Any]) -> None:
        match body["kind"]:
            case "hello" if self.leading and sender not in self._present:
                self._admit(wire.read(body["card"], NodeInfo))
            case "welcome" if body["node"] == self.me.id:
                self.me = replace(self.me, name=body["name"])
                if body["warning"]:
                    self._warn(body["warning"])
            case "refusal" if body["node"] == self.me.id:
                self.refusal = UsageError(body["why"])
            case "request" if not self.leading:
                mine = self.me.id in body["to"]
                self.request = Call(body["topic"], body["number"], body["value"]) if mine else self.request
            case "answer" if body["number"] == self._awaited:
                self._answers[sender] = body["value"]
            case "note":
                self._notes.setdefault(body["topic"], {})[sender] = body["value"]
            case "news" if body["origin"] != self.me.id and (not self.leading or sender in self._present):
                if self.leading:
                    self._send(**body)
                listener = self._listeners[body["topic"]]
                listener(wire.read_question(listener, body["value"]))

    def _admit(self, info: NodeInfo) -> None:
        others = [other for other in self.present.values() if other.id != info.id]
        info = replace(info, name=free_name(info.name, {other.name for other in others}))
        if why := conflict(info, self.me, others, self._strict):
            self._send("refusal", node=info.id, why=why)
            self.troubles[info.id] = why
            self._warn(f"a node was turned away: {why}")
            return
        if warning := other_arguments(info, self.me):
            self._warn(warning)
        self._infos[info.id] = info
        self._present.add(info.id)
        self.gone.pop(info.id, None)
        self._send("welcome", node=info.id, name=info.name, warning=warning)
        self.on_join(info)
