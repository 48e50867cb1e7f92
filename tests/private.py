"""Run a command in a network that has only loopback, and fail if it was not private on its own.

    python -m tests.private COMMAND...

Not private means: a request reached the proxy, something tried to route off the machine, or a socket listened on
anything but loopback.
"""

import ipaddress
import os
import shutil
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

_ENTER = ["unshare", "--net"] + ([] if os.getuid() == 0 else ["--map-root-user"])


def available():
    return (
        bool(shutil.which("unshare") and shutil.which("ip"))
        and not subprocess.run([*_ENTER, "true"], capture_output=True).returncode
    )


def open_listeners():
    found = set()
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            host, port = local.split(":")
            address = ipaddress.ip_address(
                b"".join(bytes.fromhex(host[at : at + 8])[::-1] for at in range(0, len(host), 8))
            )
            if state == "0A" and not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
                found.add(f"listened on {address} port {int(port, 16)}")
    return found


def unroutable_attempts():
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


def watch(command):
    faults = set()

    class Proxy(socketserver.StreamRequestHandler):
        def handle(self):
            faults.add(f"asked the proxy: {self.rfile.readline(200).decode(errors='replace').strip()}")

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        process = subprocess.Popen(
            command, env=environment | {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        )
        while process.poll() is None:
            faults |= open_listeners()
            threading.Event().wait(0.25)
        proxy.shutdown()
    if attempts := unroutable_attempts():
        faults.add(f"tried {attempts} times to reach an address off the machine")
    for fault in sorted(faults):
        print(f"not private: {fault}", file=sys.stderr)
    return process.returncode or bool(faults)


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        os.execvp(_ENTER[0], [*_ENTER, sys.executable, __file__, "--inside", *sys.argv[1:]])
    sys.exit(watch(sys.argv[2:]))
