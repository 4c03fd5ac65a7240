"""The product's lab with more in it, and a spacebox that lives there."""

from spacebox.verify.lab import world
from spacebox.verify.lab.world import ALLOWED, FORBIDDEN, FRONTED, INWARD, RESOLVER, V6, A
from tests.support.home import Home, installed
from tests.support.lab.namespaces import LISTED, MIRROR, PROXY
from tests.support.lab.servers import Proxy, Socks

__all__ = ["ALLOWED", "API_PORT", "FORBIDDEN", "FRONTED", "SETTINGS", "Lab"]

API_PORT = 8081

ZONE = world.ZONE | {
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


class Lab(world.Lab):
    def __init__(self, directory):
        installed("ip", "iproute2")
        super().__init__(directory, ZONE)
        self.internet.ip(*(f"address add {each} dev wire" for each in (PROXY, LISTED, MIRROR)))
        with self.internet.entered():
            self.proxy = Proxy(PROXY, ZONE)
            self.socks = Socks([PROXY, LISTED, INWARD["private"]], ZONE)
            self.inside.listen(LISTED)
            self.inside.listen(MIRROR)

    def reset(self):
        super().reset()
        self.proxy.lines.clear()
        self.socks.reset()

    def configure(self, home, **environment):
        """Only for a home whose server starts inside `host`."""
        home.env = {k: v for k, v in home.env.items() if not k.lower().endswith("_proxy")}
        home.env |= {"SSL_CERT_FILE": str(self.authority.file), **environment}
        return home

    def home(self, directory, **settings):
        return self.configure(Home(directory, **SETTINGS | settings))
