"""Several hosts on one machine: network namespaces where the tests may make them, and loopback addresses otherwise."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess

from support.harness import BINARY, ROOT, Process


class Certificates:
    def __init__(self, folder, *hosts):
        subprocess.run([ROOT / "deploy/make-certificates.sh", folder, *hosts], check=True)
        self.folder = folder

    def flags(self, role, trusting=None):
        own = self.folder / role
        ca = (trusting or self).folder / "ca.crt"
        return ["--tls-cert", f"{own}.crt", "--tls-key", f"{own}.key", "--tls-ca", ca]


class Listener(Process):
    def __init__(self, *flags, address="127.0.0.1:0", **options):
        super().__init__("worker", "--listen", address, *flags, **options)
        try:
            self.address = self.wait_log(r"Listening on (\S+) ")[1]
        except BaseException:
            self.__exit__()
            raise

    def signal(self, number):
        """Sends a signal to the listener, and to its rank's process too."""
        os.killpg(self.process.pid, number)


class LoopbackHost:
    """A host on loopback. Its link cannot be cut, so its processes are stopped instead, which is as silent."""

    program = (BINARY,)

    def __init__(self, number):
        self.ip = f"127.0.0.{number}"

    @contextlib.contextmanager
    def cut_off(self, listeners):
        for listener in listeners:
            listener.signal(signal.SIGSTOP)
        yield
        for listener in listeners:
            listener.signal(signal.SIGCONT)


class NamespaceHost:
    def __init__(self, number, holder):
        self.ip = f"10.77.0.{number}"
        self.cable = f"cable{number}"
        enter = ("nsenter", f"--net=/proc/{holder}/ns/net")
        self.program = (*enter, BINARY)
        ip(
            f"link add {self.cable} type veth peer name eth0 netns {holder}",
            f"link set {self.cable} master switch up",
        )
        ip("link set lo up", f"address add {self.ip}/24 dev eth0", "link set eth0 up", enter=enter)

    @contextlib.contextmanager
    def cut_off(self, _):
        """Cuts the host off, so that packets vanish while both ends still see a link."""
        ip(f"link set {self.cable} nomaster")
        yield
        ip(f"link set {self.cable} master switch")


def ip(*commands, enter=()):
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def may_make_namespaces():
    trial = "unshare --net sh -c 'ip link add type veth && ip link add type bridge'"
    return shutil.which("nsenter") and subprocess.run(trial, shell=True, capture_output=True).returncode == 0


@contextlib.contextmanager
def namespace():
    """Yields the pid of a process in a new network namespace.

    That has no name, so it ends with the tests however they do.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], **pipes) as holder:
        holder.stdout.readline()
        yield holder.pid


@contextlib.contextmanager
def inside(pid):
    """Moves this thread, and what it starts, to the network of `pid`."""
    setns = ctypes.CDLL(None).setns
    with open("/proc/thread-self/ns/net") as home, open(f"/proc/{pid}/ns/net") as away:
        assert setns(away.fileno(), 0) == 0
        try:
            yield
        finally:
            assert setns(home.fileno(), 0) == 0


@contextlib.contextmanager
def network(count, namespaces):
    """Yields `count` hosts. The caller is on one more, and the machine's own network is left as it is."""
    numbers = range(2, 2 + count)
    if not namespaces:
        yield [LoopbackHost(number) for number in numbers]
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(inside(stack.enter_context(namespace())))
        ip("link set lo up", "link add switch type bridge", "address add 10.77.0.1/24 dev switch", "link set switch up")
        yield [NamespaceHost(number, stack.enter_context(namespace())) for number in numbers]
