"""What the host may ask for."""

import socket
import traceback
from contextlib import suppress

from .contexts import Context, Contexts
from .execution import Execution
from .wire import Client, Json, RefusalError

_WARM_UP = f"__import__('{__package__}.warm_up').warm_up.run()"


def serve(contexts: Contexts, connection: socket.socket) -> None:
    with connection, suppress(OSError):
        client = Client(connection)
        try:
            if request := client.request():
                _answer(contexts, client, request)
        except RefusalError as refusal:
            client.add("refusal", **refusal.reply)
        except Exception as error:
            traceback.print_exc()
            failure = RefusalError("upstream_error", f"the interpreter failed: {error!r}")
            client.add("refusal", **failure.reply)
        client.flush()


def _answer(contexts: Contexts, client: Client, request: Json) -> None:
    shown = []
    match request["op"]:
        case "execute":
            _execute(contexts, client, request)
            return
        case "contexts":
            shown = contexts.all()
        case "create":
            shown = [context := contexts.create(request["language"], request["cwd"])]
            try:
                _wait_for(context)
            except RefusalError:
                contexts.delete(context)
                raise
        case "restart":
            context = contexts.find(request["context"])
            contexts.restart(context, context.kernel)
            _wait_for(context)
        case "delete":
            contexts.delete(contexts.find(request["context"]))
        case "warm_up":
            _warm_up(contexts.default("python"), client)
    client.add("contexts", contexts=[each.describe() for each in shown])


def _execute(contexts: Contexts, client: Client, request: Json) -> None:
    named = request["context"]
    context = contexts.find(named) if named else contexts.default(request["language"])
    client.add("started")
    if not (kernel := context.kernel).alive:
        text = f"[{kernel.cause_of_death()[1]} since the last call, and its state is lost]\n"
        client.add("output", stream="stderr", text=text)
        contexts.restart(context, kernel)
    client.flush()
    Execution(kernel := context.kernel, client, request).run()
    if not kernel.alive:
        contexts.restart(context, kernel)
    client.add("end")


def _wait_for(context: Context) -> None:
    with (kernel := context.kernel).turn:
        if not kernel.dismissed:
            kernel.wait_until_ready()


def _warm_up(context: Context, client: Client) -> None:
    """Silently, so that it is neither counted nor remembered."""
    request = {"code": _WARM_UP, "silent": True, "identity": "", "env": {}, "once": {}}
    with client.muted():
        Execution(context.kernel, client, request).run()
    if not context.kernel.alive:
        why = context.kernel.cause_of_death()[1]
        raise RefusalError("failed_precondition", f"{why} while it loaded its libraries")
