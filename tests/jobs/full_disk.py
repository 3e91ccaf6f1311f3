"""Fills a small disk through each library's writer, and prints what is said of each error."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import safetensors.torch
import torch

from smdebug_stream.rank.crash.exceptions import describe

FOLDER = Path(sys.argv[1])
VALUES = torch.ones(100_000)


def with_pickle(where):
    with open(where, "wb") as stream:
        pickle.dump(VALUES, stream)


def with_h5py(where):
    with h5py.File(where, "w") as store:
        store["values"] = VALUES.numpy()


WRITERS = {
    "a.pt": lambda where: torch.save(VALUES, where),
    "a.safetensors": lambda where: safetensors.torch.save_file({"a": VALUES}, where),
    "a.npy": lambda where: np.save(where, VALUES.numpy()),
    "a.npz": lambda where: np.savez(where, VALUES.numpy()),
    "a.bin": lambda where: Path(where).write_bytes(bytes(400_000)),
    "a.pkl": with_pickle,
    "a.copy": lambda where: shutil.copyfile(torch.nn.functional.__file__, where),
    "a.h5": with_h5py,
}
found = {}
for name, write in WRITERS.items():
    try:
        write(str(FOLDER / name))
    except Exception as error:
        found[name] = describe(error).get("disk")
    for file in FOLDER.iterdir():
        file.unlink()
print(json.dumps(found), flush=True)
