"""The store of torch's rendezvous, at which the nodes of a job learn which of them leads."""

import json
import socket
from typing import Any

from ..settings import Rendezvous
from ..system.network import check_port, is_refusal
from .address import Address, is_this_machine, own_host

_VISITOR = "healrun/visitor"
_ETCD_SPELLINGS = {"cacert": "ca_cert", "cert": "ssl_cert", "key": "ssl_cert_key"}  # of its older backend


class Unreachable(Exception):
    """The message says why, for the user."""


class Endpoint:
    """The endpoint is the rendezvous address that the user gave. Nodes ask there which of them leads."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.other_job: str | None = None  # the --rdzv-id of a node that came here for another job
        self._rendezvous = rendezvous
        self._prefix = f"healrun/{rendezvous.id}"
        self._store: Any = None
        self._hosting = False
        self._renewals = 0

    def own_host(self) -> str:
        rendezvous = self._rendezvous
        if rendezvous.local_addr or not rendezvous.port:
            return rendezvous.local_addr or socket.getfqdn()
        self.leader()
        return "" if self._hosting else own_host(rendezvous.host)

    def leader(self) -> tuple[Address, int] | None:
        """Return the leader that is named here, with a count that rises for as long as it leads."""
        try:
            self._store = self._store if self._store is not None else self._open()
            self._note_stranger()
            if not self._store.check([f"{self._prefix}/leader"]):
                return None
            *address, count = json.loads(self._store.get(f"{self._prefix}/leader"))
            return Address(*address), count
        except Unreachable:
            raise
        except Exception as error:  # each backend has errors of its own
            self._store = None
            problem = str(error.__cause__ or error).partition("\n")[0]
            raise Unreachable(f"the endpoint {self._rendezvous.endpoint} cannot be used: {problem}") from None

    def claim(self, after: Address | None, address: Address) -> bool:
        """Of all nodes that would follow a leader who is gone, the store lets one."""
        if self._store.add(f"{self._prefix}/after/{after.id if after else ''}", 1) != 1:
            return False
        self.announce(address)
        return True

    def announce(self, address: Address) -> None:
        self._renewals += 1
        self._store.set(f"{self._prefix}/leader", json.dumps([*address, self._renewals]))

    def _note_stranger(self) -> None:
        if self._rendezvous.backend not in ("static", "c10d"):
            return  # an etcd server is there for many jobs
        last = self._store.get(_VISITOR).decode() if self._store.check([_VISITOR]) else self._rendezvous.id
        self.other_job = last if last != self._rendezvous.id else self.other_job
        self._store.set(_VISITOR, self._rendezvous.id)

    def _open(self) -> Any:
        from torch.distributed.elastic import rendezvous as torch_rendezvous

        ours = self._rendezvous

        def parameters(endpoint: str, **conf: Any) -> Any:
            conf = {**{_ETCD_SPELLINGS.get(key, key): value for key, value in ours.conf.items()}, **conf}
            return torch_rendezvous.RendezvousParameters(ours.backend, endpoint, ours.id, *ours.nodes, **conf)

        if ours.backend in ("etcd", "etcd-v2"):
            from torch.distributed.elastic.rendezvous import etcd_rendezvous_backend

            self._must_answer()
            return etcd_rendezvous_backend.create_backend(parameters(ours.endpoint))[1]
        if ours.backend not in ("static", "c10d"):
            from torch.distributed.elastic.rendezvous import registry

            met = registry.get_rendezvous_handler(parameters(ours.endpoint)).next_rendezvous()
            return met[0] if isinstance(met, tuple) else met.store

        from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import create_backend

        if not ours.port:
            return create_backend(parameters(ours.host))[1]
        may_host = is_this_machine(ours.host) if ours.is_host is None else ours.is_host
        if may_host and is_refusal(check_port("localhost", ours.port)):
            store = create_backend(parameters(f"localhost:{ours.port}", is_host=True))[1]
            self._hosting = True
            return store
        if ours.is_host and not self._hosting:
            raise Unreachable(f"this node is to host the endpoint, but port {ours.port} is taken")
        self._must_answer()
        return create_backend(parameters(ours.endpoint, is_host=False))[1]

    def _must_answer(self) -> None:
        if problem := check_port(self._rendezvous.host, self._rendezvous.port):
            raise Unreachable(f"the endpoint {self._rendezvous.endpoint} {problem.text}")
