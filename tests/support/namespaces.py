"""Emulated hosts and disks: Linux namespaces that are removed when the process that created them exits."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

_CLONE_FS = 0x200


def are_available():
    tools = all(map(shutil.which, ("ip", "nft", "unshare", "nsenter")))
    return (
        tools
        and not subprocess.run(
            ["unshare", "--net", "nft", "add table inet t"], capture_output=True
        ).returncode
    )


def enter(path):
    """Enter the network or mount namespace at `path`. A mount namespace resets the current directory."""
    libc = ctypes.CDLL(None)
    descriptor = os.open(path, os.O_RDONLY)
    if libc.unshare(_CLONE_FS) or libc.setns(descriptor, 0):
        raise PermissionError(f"can't enter {path}")
    os.close(descriptor)


class Namespace:
    def __init__(self, address=None):
        self.address = address
        command = ["unshare", "--net", "sh", "-c", "echo; read _"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.holder.stdout.readline()
        self.path = f"/proc/{self.holder.pid}/ns/net"
        self.prefix = ["nsenter", f"--net={self.path}"]

    def run(self, *command, text):
        subprocess.run([*self.prefix, *command], input=text, text=True, check=True)

    def ip(self, *lines):
        self.run("ip", "-batch", "-", text="\n".join(lines) + "\n")


class Network:
    def __init__(self, hosts):
        self._switch = Namespace()
        self._switch.ip("link add name switch type bridge", "link set switch up")
        self.hosts = [Namespace(f"192.0.2.{host_index + 1}") for host_index in range(hosts)]
        for host_index, host in enumerate(self.hosts):
            self._switch.ip(
                f"link add port{host_index} type veth peer name eth0 netns {host.holder.pid}",
                f"link set port{host_index} master switch up",
            )
            host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up")

    def cut(self, host_index, *others):
        """Silently drop all packets between host `host_index` and `others`, by default all other hosts."""
        target = self.hosts[host_index]
        for other in [self.hosts[index] for index in others] or set(self.hosts) - {target}:
            for receiver, sender in ((target, other), (other, target)):
                chain = f"chain in {{ type filter hook input priority 0; ip saddr {sender.address} drop; }}"
                receiver.run("nft", "-f", "-", text=f"table inet cut {{\n{chain}\n}}\n")

    def unplug(self, host_index):
        """Detach a host from the bridge. Its link stays up, so its packets are dropped silently."""
        self._switch.ip(f"link set port{host_index} nomaster")

    def plug_in(self, host_index):
        self._switch.ip(f"link set port{host_index} master switch")

    def reconnect(self):
        for host in self.hosts:
            host.run("nft", "-f", "-", text="flush ruleset\n")

    def close(self):
        for namespace in (self._switch, *self.hosts):
            namespace.holder.kill()
            namespace.holder.communicate()


class Tmpfs:
    """A tmpfs in a private mount namespace. Every process of this user reaches it at `path`.

    A launcher must also enter `namespace`, because filelock resolves the link in `path`.
    """

    def __init__(self, directory, size="80m"):  # a snapshot needs 64 MiB of free space
        self._mount_point, self._read_only_view = directory / "tmpfs", directory / "tmpfs-read-only"
        command = ["unshare", "--mount", "--propagation=private", "sh", "-c", "echo; read _"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._holder.stdout.readline():
            raise PermissionError("can't make a mount namespace")
        self.namespace = f"/proc/{self._holder.pid}/ns/mnt"
        self.path = Path(f"/proc/{self._holder.pid}/root{self._mount_point}")
        for mount_point in (self._mount_point, self._read_only_view):
            mount_point.mkdir()
        self._run("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", self._mount_point)
        self._run("mount", "--bind", "-o", "ro", self._mount_point, self._read_only_view)

    def _run(self, *command):
        subprocess.run(["nsenter", f"--mount={self.namespace}", *command], check=True)

    def set_full(self, is_full):
        """Below its usage, tmpfs refuses a new size, so a file takes all free blocks."""
        filler = self.path / "filler"
        if not is_full:
            filler.unlink()
            return
        with filler.open("ab", buffering=0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(1 << 20))
        assert shutil.disk_usage(self.path).free == 0

    def set_read_only(self, is_read_only):
        """Open descriptors stay writable: the kernel refuses to remount a file system that has any."""
        if is_read_only:
            self._run("mount", "--bind", self._read_only_view, self._mount_point)
        else:
            self._run("umount", "--lazy", self._mount_point)

    def close(self):
        self._holder.kill()
        self._holder.communicate()
