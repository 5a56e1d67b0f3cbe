"""Runs stored exports as a serving process would: it registers the handlers, and traces no op.

It takes a file of pickled `{key: (path, operands)}`, and replaces each value there with the
results, or with the text of the error.
"""

import pickle
import sys
import traceback
from pathlib import Path

import jax

import jax_dsa


def run(path, operands):
    try:
        exported = jax.export.deserialize(bytearray(path.read_bytes()))
        with jax.enable_x64(any(x.dtype == "int64" for x in exported.out_avals)):
            return jax.device_get(exported.call(operands))
    except Exception:  # One export that fails must not hide the others.
        return traceback.format_exc()


if __name__ == "__main__":
    jax_dsa.ffi.register()
    file = Path(sys.argv[1])
    requests = pickle.loads(file.read_bytes())
    file.write_bytes(pickle.dumps({key: run(*request) for key, request in requests.items()}))
