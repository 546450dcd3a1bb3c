import socket

import pytest

from tests.recipes.machines import add_roce_device, write_spark_sys
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system import network
from tf_actor.protocol.system.network import link_environment, local_address_towards

SOCKETS = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
BOTH_DEVICES = {"NCCL_IB_HCA": "=rocep1s0f0,roceP2p1s0f0"}


@pytest.mark.parametrize(("peer", "address"), [("127.0.0.2", "127.0.0.2"), ("localhost", "127.0.0.1")])
def test_an_address_of_this_machine_is_its_own_source(peer, address):
    assert local_address_towards(peer) == address


def test_another_machine_is_reached_from_the_source_of_its_route(monkeypatch):
    monkeypatch.setattr(network, "is_own_address", lambda address: False)
    assert local_address_towards("127.0.0.2") == "127.0.0.1"


def test_an_unknown_name_is_an_operators_error(monkeypatch):
    def know_nobody(*_, **__):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", know_nobody)
    with pytest.raises(OperatorError, match="localhost cannot be resolved"):
        local_address_towards("localhost")


@pytest.mark.parametrize("peer", ["127.0.0.1", "127.0.0.2"])
def test_without_roce_only_the_interface_is_named(tmp_path, peer):
    assert link_environment(peer, {}, tmp_path) == SOCKETS


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ({}, BOTH_DEVICES | {"NCCL_IB_GID_INDEX": "3"}),
        ({"twin_state": "1: DOWN"}, {"NCCL_IB_HCA": "=rocep1s0f0", "NCCL_IB_GID_INDEX": "3"}),
        ({"twin": ()}, BOTH_DEVICES),
        ({"own": ("127.0.0.9", "127.0.0.1")}, BOTH_DEVICES),
        (
            {"own": ("127.0.0.9", "127.0.0.1"), "twin_state": "1: DOWN"},
            {"NCCL_IB_HCA": "=rocep1s0f0", "NCCL_IB_GID_INDEX": "5"},
        ),
    ],
    ids=["both", "twin-down", "twin-without-address", "indices-differ", "second-address"],
)
def test_a_spark_uses_the_working_devices_of_one_port(tmp_path, layout, expected):
    assert link_environment("127.0.0.1", {}, write_spark_sys(tmp_path, **layout)) == SOCKETS | expected


def test_another_product_in_the_same_slot_is_no_twin(tmp_path):
    add_roce_device(tmp_path, "lo", "0000:01:00.0", "mlx5_0", ["127.0.0.1"])
    add_roce_device(tmp_path, "eth1", "0002:01:00.0", "mlx5_1", ["127.0.1.1"], product="0x1017")
    assert link_environment("127.0.0.1", {}, tmp_path)["NCCL_IB_HCA"] == "=mlx5_0"


def test_the_operators_variables_are_left_alone(tmp_path):
    theirs = {"NCCL_SOCKET_IFNAME": "eth", "NCCL_IB_HCA": "mlx5"}
    assert link_environment("127.0.0.1", theirs, write_spark_sys(tmp_path)) == {"GLOO_SOCKET_IFNAME": "lo"}
