"""The initiator follows the ANA states of two scripted controllers that share a disk."""

import pytest

from harness import nvme_command as nvme
from harness import wait_for
from harness.initiator import Initiator
from harness.scripted_target import ASYNC_EVENT, DNR, NQN, ScriptedTarget, structure
from harness.tcp_target import check_round_trip, noise

OPTIMIZED, NON_OPTIMIZED, INACCESSIBLE, PERSISTENT_LOSS, CHANGE = 1, 2, 3, 4, 15
REFUSALS = {INACCESSIBLE: 0x302 | DNR, PERSISTENT_LOSS: 0x301 | DNR, CHANGE: 0x303}
ANA_LOG, ANA_NOTICE = 0x0C, 0x0C0302
CMIC, OAES, ANATT, NANAGRPID, MNAN = 76, 92, 342, 348, 540


class AnaTarget(ScriptedTarget):
    def __init__(self):
        super().__init__()
        self.identify_fields = [(CMIC, 1, 0x0A), (OAES, 4, 1 << 11), (ANATT, 1, 200)]
        self.identify_fields += [(NANAGRPID, 4, 2), (MNAN, 4, 4)]
        self.event_requests = []
        self.script = self.intercept
        self.set_state(OPTIMIZED)

    def intercept(self, link, request):
        if request.is_admin(ASYNC_EVENT):
            self.event_requests.append((link, request.cid))
        refusal = request.is_io and REFUSALS.get(self.state)
        return bool(refusal) and link.send(link.response(request.cid, refusal))

    def set_state(self, state):
        """Namespace 1 is in the second group, after one with other namespaces."""
        first = structure(40, (0, 4, 1), (4, 4, 2), (16, 1, INACCESSIBLE), (32, 4, 2), (36, 4, 3))
        second = structure(36, (0, 4, 2), (4, 4, 1), (16, 1, state), (32, 4, 1))
        self.logs[ANA_LOG] = bytes(structure(16, (8, 2, 2)) + first + second)
        self.state = state

    def announce(self, state):
        self.set_state(state)
        link, cid = wait_for(lambda: self.event_requests).pop()
        link.send(link.response(cid, result=ANA_NOTICE))


@pytest.fixture
def targets():
    with AnaTarget() as first, AnaTarget() as second:
        second.disk = first.disk
        yield first, second


@pytest.fixture
def initiator(targets, nvmf_tgt):
    return Initiator(nvmf_tgt)


def attach(initiator, targets):
    for target in targets:
        initiator.attach(target.port, subnqn=NQN, multipath_opts={"policy": "active_active"})


def states(initiator):
    paths = initiator.disks()["Nvme0n1"]["driver_specific"]["nvme"]
    return [path["ns_data"]["ana_state"] for path in paths]


def users(queue, targets):
    """Which of the targets get some of a few commands."""
    for target in targets:
        target.requests.clear()
    check_round_trip(queue)
    return [any(request.is_io for request in target.requests) for target in targets]


def test_io_takes_the_best_paths_and_waits_when_there_is_none(initiator, targets):
    first, second = targets
    attach(initiator, targets)
    with initiator.queue() as queue:
        assert users(queue, targets) == [True, True]
        first.announce(NON_OPTIMIZED)
        wait_for(lambda: states(initiator) == ["non_optimized", "optimized"])
        assert users(queue, targets) == [False, True]
        second.announce(INACCESSIBLE)
        wait_for(lambda: states(initiator) == ["non_optimized", "inaccessible"])
        assert users(queue, targets) == [True, False]

        first.announce(INACCESSIBLE)
        wait_for(lambda: not initiator.current_ports())
        waiting = queue.submit(nvme.write(0, noise(512, 1)))
        assert not queue.has_input(0.05)
        second.announce(OPTIMIZED)
        assert queue.wait(waiting).status == 0
        assert first.disk[:512] == noise(512, 1)


def test_a_refused_command_reveals_a_change_that_was_not_announced(initiator, targets):
    attach(initiator, targets)
    with initiator.queue() as queue:
        targets[0].set_state(CHANGE)
        check_round_trip(queue)
        wait_for(lambda: states(initiator) == ["change", "optimized"])
        assert users(queue, targets) == [False, True]


def test_io_fails_when_every_path_is_lost_for_good(initiator, targets):
    attach(initiator, targets)
    with initiator.queue() as queue:
        for target in targets:
            target.set_state(PERSISTENT_LOSS)
        assert queue.execute(nvme.read(0, 1)).status


def test_io_waits_for_a_transition_only_as_long_as_the_controller_says(initiator, targets):
    targets[0].identify_fields.append((ANATT, 1, 0))
    attach(initiator, targets[:1])
    with initiator.queue() as queue:
        targets[0].set_state(CHANGE)
        assert queue.execute(nvme.read(0, 1)).status


def test_the_first_path_may_be_inaccessible(initiator, targets):
    targets[0].set_state(INACCESSIBLE)
    attach(initiator, targets)
    with initiator.queue() as queue:
        assert users(queue, targets) == [False, True]


def test_a_log_with_huge_counts(initiator, targets):
    most, liar = 2**32 - 1, targets[0]
    liar.identify_fields += [(NANAGRPID, 4, most), (MNAN, 4, most)]
    liar.logs[ANA_LOG] = bytes(structure(48, (8, 2, 65535), (20, 4, most), (32, 1, INACCESSIBLE)))
    attach(initiator, [liar])
    assert states(initiator) == ["non_optimized"]
