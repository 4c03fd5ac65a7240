"""The lab's names and servers, and a spacebox that lives among them."""

from tests.lab import namespaces
from tests.lab.authority import Authority
from tests.lab.namespaces import FRONT, HOST, INWARD, LISTED, MIRROR, PROXY, RESOLVER, V6, A, F
from tests.lab.servers import Proxy, Resolver, Site, Socks
from tests.support import Home

ALLOWED, FORBIDDEN = "a.example.com", "f.example.net"
# Two customers of one CDN.
FRONTED, NEIGHBOUR = "fronted.example.com", "neighbour.example.net"
API_PORT = 8081

ZONE = {
    ALLOWED: [A, "2600:1::99", 'TXT "hello"', "MX 5 mail.example.com."],
    FORBIDDEN: [F],
    FRONTED: [FRONT],
    NEIGHBOUR: [FRONT],
    "v6.example.com": [V6],
    "listed.example.com": [LISTED],
    "mirror.example.com": [MIRROR],
    "beside-the-mirror.example.com": [MIRROR],
}
SETTINGS = {
    "egress_resolvers": [RESOLVER],
    "egress_allow_ranges": ["10.9.8.0/24", "127.0.0.2/32"],
    "egress_hosts": {"pinned.example.com": A, "api.example.com": "127.0.0.2"},
    "egress_mirrors": ["mirror.example.com"],
    "egress_profiles": {"lab": [ALLOWED, f"tcp://{ALLOWED}:22"]},
    "egress_synthetic_range": "240.1.0.0/16",
}


class Lab:
    def __init__(self, directory):
        self.host, self.internet = namespaces.build()
        self.authority = Authority(directory, "lab")
        self.stranger = Authority(directory, "stranger")
        self.anyone = ("*.example.com", "*.example.net", A, F, FRONT)
        self.both_versions = self.authority.context(*self.anyone)
        self.http1_only = self.authority.context(*self.anyone, h2=False)
        with self.internet.entered():
            self.resolver, self.proxy = Resolver(RESOLVER, ZONE), Proxy(PROXY, ZONE)
            self.a, self.f, self.front = (Site(each, None) for each in ([A, V6], [F], [FRONT]))
            self.socks = Socks([PROXY, LISTED, INWARD["private"]], ZONE)
            self.inside = Site([LISTED, MIRROR, *INWARD.values()], None)
        with self.host.entered():
            self.own = Site([HOST, "127.0.0.1", "127.0.0.2", "::1"], None)
        self.reset()

    def reset(self):
        self.resolver.reset()
        self.proxy.lines.clear()
        self.socks.reset()
        for site in (self.a, self.f, self.front, self.inside, self.own):
            site.reset()
            site.context = self.both_versions

    def configure(self, home, **environment):
        """Only for a home whose server starts inside `host`."""
        home.env = {k: v for k, v in home.env.items() if not k.lower().endswith("_proxy")}
        home.env |= {"SSL_CERT_FILE": str(self.authority.file), **environment}
        return home

    def home(self, directory, **settings):
        return self.configure(Home(directory, **SETTINGS | settings))
