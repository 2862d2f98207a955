"""The drafting algorithms, one a file."""

from paradraft.drafter.algorithms.dflash import DFlash
from paradraft.drafter.algorithms.dflash2 import DFlash2
from paradraft.drafter.algorithms.dspark import DSpark
from paradraft.drafter.algorithms.eagle3 import Eagle3
from paradraft.drafter.algorithms.mtp import Mtp
from paradraft.drafter.algorithms.network import Network
from paradraft.drafter.algorithms.peagle import PEagle

# By DrafterConfig.kind
NETWORKS: dict[str, type[Network]] = {
    "eagle3": Eagle3,
    "peagle": PEagle,
    "dflash": DFlash,
    "dflash2": DFlash2,
    "dspark": DSpark,
    "mtp": Mtp,
}
