"""Which protocols travel, and what each call of theirs is about."""

from spacebox.model.cluster import Bridge, Registry, Ticket
from spacebox.model.node import Catalogue, Files, Interpreter, Lifecycle, Oversight, Processes
from spacebox.rpc.methods import Service

# All replicas answer to this id.
API = "api"
REGISTRY = Service(Registry)

LIFECYCLE = Service(Lifecycle, Ticket)
OVERSIGHT = Service(Oversight)
CATALOGUE = Service(Catalogue)
BRIDGE = Service(Bridge)
# The scope of these is a sandbox's id.
GUEST = {
    "processes": Service(Processes, str),
    "files": Service(Files, str),
    "interpreter": Service(Interpreter, str),
}
