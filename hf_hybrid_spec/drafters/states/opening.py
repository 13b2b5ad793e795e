"""The choice between the two ways to run a draft network."""

from hf_hybrid_spec.drafters.kind import Pairing
from hf_hybrid_spec.drafters.state_drafter import StateDrafter
from hf_hybrid_spec.drafters.states.network import DraftNetwork
from hf_hybrid_spec.drafters.states.replayed import ReplayedDrafter
from hf_hybrid_spec.drafters.states.stepped import SteppedDrafter
from hf_hybrid_spec.machine.interpreting import is_interpreting


def drafter_for(network: DraftNetwork, pairing: Pairing) -> StateDrafter:
    """On CUDA a node costs less than a wait for the host. Elsewhere it is the other way round."""
    is_replayed = network.device.type == "cuda" or is_interpreting()
    return (ReplayedDrafter if is_replayed else SteppedDrafter)(network, pairing)
