"""A web server that costs next to nothing. GET /N gives N bytes.

Usage: python -m bench.origin ADDRESS CERTIFICATE
"""

import asyncio
import ssl
import sys
from contextlib import suppress

import uvloop

BLOCK = bytes(2**18)


async def answer(reader, writer):
    with suppress(OSError, asyncio.IncompleteReadError):
        while True:
            size = int((await reader.readuntil(b"\r\n\r\n")).split()[1][1:])
            writer.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size + BLOCK[: size % len(BLOCK)]
            )
            for _ in range(size // len(BLOCK)):
                writer.write(BLOCK)
                await writer.drain()
    writer.close()


async def main(address, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    servers = [
        await asyncio.start_server(answer, address, port, ssl=tls)
        for port, tls in ((80, None), (443, context))
    ]
    print("ready", flush=True)
    await servers[0].serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
