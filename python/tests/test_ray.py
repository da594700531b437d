"""The Ray transport, on a real cluster of one host."""

import os
import pickle
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch
from support import MIB, blocks_of

import cofab
import cofab.ray

pytestmark = [
    pytest.mark.skipif("COFAB_TEST_OWN_NETWORK" not in os.environ, reason="Ray needs a network of its own"),
    pytest.mark.timeout(150),
]

cofab.ray.register()
cofab.ray.register()


def sample():
    torch.manual_seed(0)
    large = torch.randn(1024, 1024)
    return {"large": large, "again": large, "turned": large.T, "small": [large[0].bfloat16(), torch.empty(0)], "n": 3}


def is_sample(tree):
    pairs = [(tree[key], sample()[key]) for key in ("large", "again", "turned")]
    return tree["n"] == 3 and all(
        torch.equal(*each) for each in [*pairs, *zip(tree["small"], sample()["small"], strict=True)]
    )


def transport():
    from ray.experimental.gpu_object_manager.util import get_tensor_transport_manager

    return get_tensor_transport_manager("COFAB")


@ray.remote(num_cpus=0)
class Actor:
    @ray.method(tensor_transport="cofab")
    def give(self, make):
        return make()

    def apply(self, function, *arguments):
        return function(*arguments)


@pytest.fixture(scope="module")
def actors():
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "COFAB_PEER_TIMEOUT": "60s"}
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 * MIB)
    yield Actor.remote(), Actor.remote()
    ray.shutdown()


def test_tensors_pass_between_actors_and_the_driver(actors):
    source, target = actors
    made = source.give.remote(sample)
    assert ray.get(target.apply.remote(is_sample, made)) and is_sample(ray.get(made))
    put = source.apply.remote(lambda: [ray.put(sample(), _tensor_transport="cofab")])
    assert ray.get(target.apply.remote(lambda refs: is_sample(ray.get(refs[0])), put))
    assert ray.get(target.apply.remote(len, source.give.remote(lambda: "no tensor"))) == 9
    del made, put
    while ray.get(source.apply.remote(lambda: len(transport()._exposed))):
        time.sleep(0.01)


def test_a_process_without_the_clusters_secret_is_refused(actors):
    address = ray.get(actors[0].apply.remote(lambda: transport()._endpoint().addresses()[-1]))
    with cofab.sync.Runtime() as stranger, pytest.raises(cofab.AccessDenied):
        stranger.connect(address)


def test_an_actor_that_dies_in_mid_transfer_does_not_take_its_peer(actors):
    doomed, (source, target) = Actor.remote(), actors
    process = ray.get(doomed.apply.remote(os.getpid))
    made = doomed.give.remote(lambda: torch.ones(64 * MIB, dtype=torch.uint8))
    assert ray.get(target.apply.remote(len, made)) == 64 * MIB
    os.kill(process, signal.SIGSTOP)
    taking = target.apply.remote(len, made)
    asking = target.__ray_call__.options(concurrency_group="_ray_system_error")
    while not ray.get(asking.remote(lambda _: any(transport()._reads.values()))):
        time.sleep(0.01)
    os.kill(process, signal.SIGKILL)
    with pytest.raises(ray.exceptions.RayTaskError, match="PeerLost"):
        ray.get(taking)
    assert ray.get(target.apply.remote(is_sample, source.give.remote(sample)))


def test_an_abort_ends_a_transfer_before_or_after_it_has_begun(actors):
    ours = cofab.ray.Transport()
    expose = lambda: transport().extract_tensor_transport_metadata("kept", [torch.ones(MIB)])  # noqa: E731
    exposed, process = ray.get([actors[0].apply.remote(expose), actors[0].apply.remote(os.getpid)])
    early, late, after = (ours.get_communicator_metadata(None, None) for _ in range(3))
    ours.abort_transport("kept", early)
    with pytest.raises(cofab.Closed, match="aborted"):
        ours.recv_multiple_tensors("kept", exposed, early)
    os.kill(process, signal.SIGSTOP)
    try:
        with ThreadPoolExecutor() as threads:
            reading = threads.submit(ours.recv_multiple_tensors, "kept", exposed, late)
            while not ours._reads.get(late.name):
                time.sleep(0.001)
            ours.abort_transport("kept", late)
            assert isinstance(reading.exception(), cofab.Closed)
    finally:
        os.kill(process, signal.SIGCONT)
    assert ours.recv_multiple_tensors("kept", exposed, after)[0].all()


def test_the_signatures_of_later_versions(actors, monkeypatch):
    ours, tensors, buffers = cofab.ray.Transport(), [torch.ones(MIB)], [torch.zeros(MIB)]
    exposed = pickle.loads(pickle.dumps(ours.extract_tensor_transport_metadata("one", tensors)))
    assert exposed.tensor_device in ["cpu"]
    got = ours.recv_multiple_tensors("one", exposed, ours.get_communicator_metadata(None, None), buffers)
    assert got[0] is buffers[0] and buffers[0].all()
    ours.garbage_collect("one", exposed, tensors)
    with pytest.raises(cofab.AccessDenied):
        ours.recv_multiple_tensors("one", exposed, ours.get_communicator_metadata(None, None))
    given = []
    monkeypatch.setattr(cofab.ray, "register_tensor_transport", lambda a, b, c, data_type: given.append(data_type))
    cofab.ray.register.__wrapped__()
    assert given == [torch.Tensor]


def test_the_pages_code_runs(actors):
    (block,) = (each for each in blocks_of("docs/tensors.md") if "import ray" in each)
    exec(block, {})
