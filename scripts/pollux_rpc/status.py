"""rpc.py status: what is built on what, and who uses it."""

from __future__ import annotations

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .client import Client, failure_of
from .schema import Json
from .text import can_show, plain, plural, size

METHOD_NOT_FOUND = -32601
BATCH_CALLS = 256


@dataclass
class Node:
    text: str
    children: list[Node] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("filter", nargs="?", default="", help="Only the trees with this text.")


def ask(client: Client, method: str) -> Any:
    """An empty list from a program that lacks the method: vhost has no subsystems."""
    request = client.request(method)
    reply = client.exchange(request)
    if reply.get("error", {}).get("data", {}).get("reason") == "unknown_method":
        return []
    if "error" in reply:
        raise failure_of(request, reply["error"])
    return reply["result"]


def ask_each(client: Client, method: str, nqns: list[str]) -> dict[str, Any]:
    """A subsystem that has gone meanwhile gives an empty list."""
    results = {}
    for first in range(0, len(nqns), BATCH_CALLS):
        requests = [client.request(method, {"nqn": nqn}) for nqn in nqns[first:][:BATCH_CALLS]]
        replies = {reply["id"]: reply for reply in client.exchange(requests)}
        for request in requests:
            reply = replies[request["id"]]
            if reply.get("error", {}).get("code") == METHOD_NOT_FOUND:
                raise failure_of(request, reply["error"])
            results[request["params"]["nqn"]] = reply.get("result", [])
    return results


def place(address: Json, with_port: bool = True) -> str:
    host, port = address.get("traddr", ""), address.get("trsvcid") if with_port else ""
    if port and address.get("adrfam") == "IPv6":
        host = f"[{host}]"
    return f"{address['trtype']} {host}{f':{port}' if port else ''}"


def host_nodes(queues: list[Json]) -> list[Node]:
    io_queues = Counter(queue["cntlid"] for queue in queues if queue["qid"])
    nodes = []
    for cntlid, queue in {queue["cntlid"]: queue for queue in reversed(queues)}.items():
        peer = queue.get("peer_address")
        origin = place(peer, with_port=False) if peer else queue["listen_address"]["trtype"]
        facts = [f"from {origin}", f"controller {cntlid}", plural(io_queues[cntlid], "I/O queue")]
        facts += [] if queue["state"] == "enabled" else [queue["state"]]
        nodes.append(Node(f"host {queue['hostnqn']} ({', '.join(facts)})"))
    return nodes[::-1]


def subsystem_exports(client: Client) -> Iterator[tuple[str | None, Node]]:
    subsystems = [s for s in ask(client, "nvmf_get_subsystems") if s["subtype"] != "Discovery"]
    queues = ask_each(client, "nvmf_subsystem_get_qpairs", [s["nqn"] for s in subsystems])
    for subsystem in subsystems:
        nqn, hosts = subsystem["nqn"], host_nodes(queues[subsystem["nqn"]])
        where = ", ".join(map(place, subsystem["listen_addresses"])) or "no listener"
        for ns in subsystem["namespaces"]:
            yield ns["bdev_name"], Node(f"subsystem {nqn} namespace {ns['nsid']} ({where})", hosts)
        if not subsystem["namespaces"]:
            yield None, Node(f"subsystem {nqn} ({where})", hosts)


def vhost_disks(kind: str, details: Any) -> list[tuple[str | None, str]]:
    if kind == "block":
        return [(details["bdev"], "vhost-blk {}" + " read-only" * details["readonly"])]
    if kind == "scsi":
        luns = [(target, lun) for target in details for lun in target["luns"]]
        named = [(u["bdev_name"], f"vhost-scsi {{}} target {t['scsi_dev_num']}") for t, u in luns]
        return named or [(None, "vhost-scsi {}")]
    named = [(ns["bdev"], f"vhost-nvme {{}} namespace {ns['nsid']}") for ns in details]
    return named or [(None, "vhost-nvme {}")]


def vm_node(session: Json) -> Node:
    state = plural(session["max_queues"], "queue") if session["started"] else "not started"
    return Node(f"VM {session['name']} ({state})")


def vhost_exports(client: Client) -> Iterator[tuple[str | None, Node]]:
    for controller in ask(client, "vhost_get_controllers"):
        vms = [vm_node(session) for session in controller.get("sessions", [])]
        for kind, details in controller["backend_specific"].items():
            for bdev, form in vhost_disks(kind, details):
                yield (
                    bdev,
                    Node(f"{form.format(controller['ctrlr'])} ({controller['socket']})", vms),
                )


def detail(bdev: Json, *keys: str) -> Any:
    """The first of these that its driver reports."""
    drivers = [value for value in bdev["driver_specific"].values() if isinstance(value, dict)]
    return next((driver[key] for driver in drivers for key in keys if key in driver), None)


def bdev_node(bdev: Json) -> Node:
    facts = [bdev["product_name"], size(bdev["num_blocks"] * bdev["block_size"])]
    facts.append(f"{bdev['block_size']}-byte blocks")
    facts += [] if bdev["supported_io_types"]["write"] else ["read-only"]
    facts += [f"{name} {limit}" for name, limit in bdev["assigned_rate_limits"].items() if limit]
    facts += ["draining"] if bdev.get("draining") else []
    return Node(f"bdev {bdev['name']} ({', '.join(facts)})")


def drive_node(group: Json) -> Node:
    paths = [f"{place(each['trid'])} {each['state']}" for each in group["ctrlrs"]]
    return Node(f"drive {group['name']} ({', '.join(paths)})")


def medium_of(bdev: Json, drives: dict[str, Node]) -> str:
    if "nvme" in bdev["driver_specific"] and bdev["name"].rpartition("n")[0] in drives:
        return drives[bdev["name"].rpartition("n")[0]].text
    if path := detail(bdev, "filename"):
        return f"file {path}"
    if image := detail(bdev, "rbd_name"):
        return f"Ceph image {detail(bdev, 'pool_name')}/{image}"
    return "memory" if bdev["product_name"] == "Malloc disk" else "no medium"


def forest(client: Client) -> list[Node]:
    drives = {g["name"]: drive_node(g) for g in ask(client, "bdev_nvme_get_controllers")}
    bdevs = client.call("bdev_get_bdevs")
    nodes: dict[str | None, Node] = {bdev["name"]: bdev_node(bdev) for bdev in bdevs}
    media: dict[str, list[Node]] = defaultdict(list, {node.text: [] for node in drives.values()})
    for bdev in bdevs:
        base = nodes.get(detail(bdev, "base_bdev", "base_bdev_name"))
        (base.children if base else media[medium_of(bdev, drives)]).append(nodes[bdev["name"]])
    for name, export in (*subsystem_exports(client), *vhost_exports(client)):
        (nodes[name].children if name in nodes else media["without a disk"]).append(export)
    return [Node(text, children) for text, children in media.items()]


def pruned(nodes: list[Node], text: str) -> list[Node]:
    """The nodes with that text, with all that is under them and the way to them."""
    kept = [
        node if text in node.text else Node(node.text, pruned(node.children, text))
        for node in nodes
    ]
    return [node for node in kept if text in node.text or node.children]


def lines_of(node: Node, marks: list[str]) -> Iterator[str]:
    yield plain(node.text)
    for number, child in enumerate(node.children, 1):
        first, rest = marks[2:] if number == len(node.children) else marks[:2]
        for index, line in enumerate(lines_of(child, marks)):
            yield (rest if index else first) + line


def run(client: Client, args: argparse.Namespace) -> None:
    version, reactors = client.call("spdk_get_version"), client.call("framework_get_reactors")
    cores = ",".join(str(reactor["lcore"]) for reactor in reactors["reactors"])
    roots = pruned(forest(client), args.filter)
    marks = ["├─ ", "│  ", "└─ ", "   "] if can_show("├") else ["|- ", "|  ", "`- ", "   "]
    print(plain(f"{version['version']}; process {reactors['pid']}, cores {cores}"))
    for root in roots:
        print(*lines_of(root, marks), sep="\n")
    if not roots:
        print("Nothing has that text." if args.filter else "It has no disks and no exports.")
