"""The four algorithms as they are trained. Each computes what its namesake in drafter/ serves."""

from paradraft.drafter.config import Algorithm
from paradraft.training.algorithms.dflash import DFlash
from paradraft.training.algorithms.dspark import DSpark
from paradraft.training.algorithms.eagle3 import Eagle3
from paradraft.training.algorithms.network import TrainableNetwork
from paradraft.training.algorithms.peagle import PEagle

NETWORKS: dict[Algorithm, type[TrainableNetwork]] = {
    "eagle3": Eagle3,
    "peagle": PEagle,
    "dflash": DFlash,
    "dspark": DSpark,
}
