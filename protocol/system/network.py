"""The link between the nodes: this machine's address on it, its interface and its RoCE devices."""

import ipaddress
import os
import socket
from collections.abc import Mapping
from pathlib import Path

import psutil
from msgspec import Struct

from tf_actor.protocol.errors import OperatorError

SYS = Path("/sys")


class RoceDevice(Struct, frozen=True):
    name: str
    active: bool
    gid_index: int | None
    """This numbers the RoCE v2 entry that holds its IPv4 address."""


class Link(Struct, frozen=True):
    address: str
    interface: str
    roce: tuple[RoceDevice, ...]
    """The interface's own device comes first, and then any others of the same physical port."""


def local_address_towards(peer: str) -> str:
    """Return the source address of the route to a host. An address of this machine is its own source."""
    address = resolve_host(peer)
    if is_own_address(address):
        return address
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))  # a datagram socket only looks the route up
            return str(probe.getsockname()[0])
    except OSError as error:
        raise OperatorError(
            f"There is no route to {peer}: {error.strerror}. Check the cable and `ip address`."
        ) from error


def resolve_host(host: str) -> str:
    """Return a numeric address, in IPv4 if the host has one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError) as error:
        raise OperatorError(f"The name {host} cannot be resolved. Give its numeric address.") from error
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(host: str) -> bool:
    """No name is looked up: it could lead elsewhere by the time a server listens."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_own_address(address: str) -> bool:
    return is_loopback(address) or address in interface_addresses()


def interface_addresses() -> dict[str, str]:
    """Map each address to its interface. This avoids /sys, which may describe another network namespace."""
    return {
        entry.address.partition("%")[0]: interface
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }


def link_towards(peer: str, sys_root: Path = SYS) -> Link:
    address = local_address_towards(peer)
    interfaces = interface_addresses()
    # The loopback interface answers to all of 127/8, but lists one address.
    interface = interfaces.get(address) or (interfaces.get("127.0.0.1") if is_loopback(address) else None)
    if interface is None:
        raise OperatorError(f"No interface has {address}, the address towards {peer}. Check `ip address`.")
    return Link(address, interface, _roce_devices(interface, address, sys_root))


def link_environment(
    peer: str, environment: Mapping[str, str] = os.environ, sys_root: Path = SYS
) -> dict[str, str]:
    """Return the variables that tie torch.distributed to the link, less those that the operator has set."""
    variables = link_variables(link_towards(peer, sys_root))
    if environment.get("NCCL_IB_HCA"):
        variables.pop("NCCL_IB_GID_INDEX", None)  # it was read from devices that may not be theirs
    return {name: value for name, value in variables.items() if not environment.get(name)}


def link_variables(link: Link) -> dict[str, str]:
    # NCCL takes names as prefixes, unless the list begins with "=".
    variables = {"GLOO_SOCKET_IFNAME": link.interface, "NCCL_SOCKET_IFNAME": f"={link.interface}"}
    active = [device for device in link.roce if device.active]
    if active:
        variables["NCCL_IB_HCA"] = "=" + ",".join(device.name for device in active)
    # One index serves every device, so where they differ NCCL must choose for each.
    indices = {device.gid_index for device in active}
    if len(indices) == 1 and None not in indices:
        variables["NCCL_IB_GID_INDEX"] = str(indices.pop())
    return variables


def _roce_devices(interface: str, address: str, sys_root: Path) -> tuple[RoceDevice, ...]:
    function = sys_root / "class/net" / interface.partition(":")[0] / "device"
    own = [_read_device(folder, address) for folder in sorted(function.glob("infiniband/*"))]
    if not own:
        return ()
    twins = [
        _read_device(folder, None)
        for folder in sorted(sys_root.glob("class/net/*/device/infiniband/*"))
        if _are_twins(function.resolve(), folder.parents[1].resolve())
    ]
    return tuple(dict.fromkeys(own + twins))


def _are_twins(function: Path, other: Path) -> bool:
    """A DGX Spark reaches one port through two PCI domains, as 0000:01:00.0 and 0002:01:00.0."""
    same_slot = function.name.partition(":")[2] == other.name.partition(":")[2]
    same_product = all(_read(function / name) == _read(other / name) for name in ("vendor", "device"))
    return function != other and same_slot and same_product


def _read_device(folder: Path, address: str | None) -> RoceDevice:
    port = folder / "ports/1"
    return RoceDevice(folder.name, _read(port / "state").endswith(": ACTIVE"), _gid_index(port, address))


def _gid_index(port: Path, address: str | None) -> int | None:
    """Find the first RoCE v2 entry with this IPv4 address, or with any if none is given."""
    for index in sorted(int(entry.name) for entry in port.glob("gids/[0-9]*")):
        if _read(port / f"gid_attrs/types/{index}") == "RoCE v2":
            held = ipaddress.IPv6Address(_read(port / f"gids/{index}") or "::").ipv4_mapped
            if held and address in (None, str(held)):
                return index
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # an unused GID's attributes exist, but cannot be read
        return ""
