"""Which protocols travel, and what each call of theirs is about."""

from spacebox.model.cluster import FencingToken, GuestStreams, Registry
from spacebox.model.node import Files, ImageStore, Interpreter, Lifecycle, NodeQueries, Processes
from spacebox.rpc.methods import Service

# All replicas answer to this id.
API = "api"
REGISTRY = Service(Registry)

LIFECYCLE = Service(Lifecycle, FencingToken)
QUERIES = Service(NodeQueries)
IMAGES = Service(ImageStore)
STREAMS = Service(GuestStreams)
# The scope of these is a sandbox's id.
GUEST = {
    "processes": Service(Processes, str),
    "files": Service(Files, str),
    "interpreter": Service(Interpreter, str),
}
