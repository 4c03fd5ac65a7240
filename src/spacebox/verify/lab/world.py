"""The lab: a network namespace for spacebox, joined by a veth pair to one for the internet."""

from pathlib import Path

from spacebox.verify.lab.authority import Authority
from spacebox.verify.lab.namespaces import Namespace
from spacebox.verify.lab.sites import Resolver, Site

# These addresses exist only inside the lab. Most look public, because the gateway refuses the
# ranges that are reserved for documentation.
HOST, ROUTER, RESOLVER = "11.22.33.1", "11.22.33.2", "11.22.33.53"
A, F, FRONT, V6 = "11.22.33.10", "11.22.33.20", "11.22.33.30", "2600:1::10"
INWARD = {
    "private": "192.168.7.7",
    "cgnat": "100.64.7.7",
    "metadata": "169.254.169.254",
    "unique-local": "fd00::7",
    "nat64": "64:ff9b::c0a8:707",
    "6to4": "2002:c0a8:707::1",
    "teredo": "2001:0:b16:2102::3f57:f8f8",
}

ALLOWED, FORBIDDEN = "a.example.com", "f.example.net"
# Two customers of one CDN.
FRONTED, NEIGHBOUR = "fronted.example.com", "neighbour.example.net"
ZONE = {
    ALLOWED: [A, "2600:1::99", 'TXT "hello"', "MX 5 mail.example.com."],
    FORBIDDEN: [F],
    FRONTED: [FRONT],
    NEIGHBOUR: [FRONT],
}


class Lab:
    def __init__(self, directory: Path, zone: dict[str, list[str]] = ZONE) -> None:
        self.host, self.internet = _create_namespaces()
        self.authority = Authority(directory, "lab")
        self.stranger = Authority(directory, "stranger")
        hosts = ("*.example.com", "*.example.net", A, F, FRONT)
        self.http1_only = self.authority.context(*hosts, h2=False)
        tls = self.authority.context(*hosts)
        with self.internet.entered():
            self.resolver = Resolver(RESOLVER, zone)
            self.a, self.f, self.front = (Site(each, tls) for each in ([A, V6], [F], [FRONT]))
            self.inside = Site(INWARD.values(), tls)
        with self.host.entered():
            self.own = Site([HOST, "127.0.0.1", "127.0.0.2", "::1"], tls)

    def reset(self) -> None:
        for server in (self.resolver, self.a, self.f, self.front, self.inside, self.own):
            server.reset()


def _create_namespaces() -> tuple[Namespace, Namespace]:
    host, internet = Namespace(), Namespace()
    host.wire_to(internet)
    remote = [RESOLVER, A, F, FRONT, V6, *INWARD.values()]
    internet.ip(
        f"address add {ROUTER}/24 dev wire",
        "address add 2600:1::2/64 dev wire nodad",
        *(f"address add {each} dev wire{' nodad' if ':' in each else ''}" for each in remote),
        "link set wire up",
    )
    host.ip(
        f"address add {HOST}/24 dev wire",
        "address add 2600:1::1/64 dev wire nodad",
        "link set wire up",
        f"route add default via {ROUTER}",
        "route add ::/0 via 2600:1::2",
    )
    return host, internet
