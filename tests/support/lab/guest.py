from spacebox.host.isolation.netns_helper import GATEWAY_ADDRESS as GATEWAY
from spacebox.verify.lab.guest import Guest
from spacebox.verify.lab.http2 import Http2

__all__ = ["GATEWAY", "Guest", "Http2"]
