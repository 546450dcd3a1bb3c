"""Whether the nodes can reach the first one, and at RoCE's speed."""

from collections.abc import Iterator, Sequence

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system import network
from tf_actor.protocol.system.network import Link, link_variables
from tf_actor.protocol.system.placement import host_of
from tf_actor.recipes.setup.preflight.facts import NodeFacts
from tf_actor.recipes.setup.preflight.findings import Finding


def head_address(nodes: Sequence[str]) -> str:
    """Return the first node's numeric address, if the others could join it there."""
    head = host_of(nodes[0])
    address = network.resolve_host(head)
    cure = "Put this machine's address on the link between the nodes first in --nodes"
    if not network.is_own_address(address):
        own = ", ".join(each for each in network.interface_addresses() if ":" not in each)
        raise OperatorError(f"The first node, {head}, is not this machine. {cure}. It has {own}.")
    if network.is_loopback(address) and any(map(_is_elsewhere, nodes[1:])):
        raise OperatorError(f"The first node is {address}, which no other machine can reach. {cure}.")
    return address


def _is_elsewhere(node: str) -> bool:
    try:
        return not network.is_own_address(network.resolve_host(host_of(node)))
    except OperatorError:
        return False  # it may be a name that only ssh's configuration knows


def check_link(node: str, facts: NodeFacts, cuda: bool) -> Iterator[Finding]:
    if isinstance(facts.link, str):
        yield Finding("problem", "link", f"On {node}: {facts.link}")
    elif facts.link:
        variables = link_variables(facts.link)
        faults = [*_roce_faults(facts.link), *_odd_overrides(variables, facts.link_overrides)] if cuda else []
        yield from (Finding("warning", "link", f"On {node}, {fault}") for fault in faults)
        if not faults:
            devices = f", with RoCE on {variables['NCCL_IB_HCA'].lstrip('=')}" if cuda else ""
            yield Finding(
                "ok", "link", f"On {node}: {facts.link.address} on {facts.link.interface}{devices}."
            )


def _roce_faults(link: Link) -> Iterator[str]:
    if not link.roce:
        yield (
            f"{link.interface} has no RoCE device, so tensors may travel by TCP, which is slower. "
            "Give --nodes the addresses of the fast link; `ibdev2netdev` lists its interfaces."
        )
    for device in link.roce:
        if not device.active:
            yield f"the RoCE device {device.name} is down. Check the cable, and bring its interface up."
        elif device.gid_index is None:
            yield f"{device.name} has no RoCE v2 entry for an IPv4 address. Give its interface such an address."


def _odd_overrides(detected: dict[str, str], overrides: dict[str, str]) -> Iterator[str]:
    for name, value in overrides.items():
        if name in detected and _names(value) != _names(detected[name]):
            yield f"{name} is {value!r}, but the link calls for {detected[name]!r}. Unset it, unless you mean it."


def _names(value: str) -> set[str]:
    return {name.removesuffix(":1") for name in value.lstrip("=").split(",")}
