"""One `jax.distributed` process of the workload `real-hosts`. `launch.py` starts them all."""

import pathlib
import sys

import jax

from bench import corpora

if __name__ == "__main__":
    folder, results, *place = sys.argv[1:]
    address, hosts, host = (flag.partition("=")[2] for flag in place)
    jax.distributed.initialize(address, int(hosts), int(host), coordinator_bind_address=address)
    pathlib.Path(results, host).write_text(str(corpora.tokenised_in_an_epoch(pathlib.Path(folder))))
