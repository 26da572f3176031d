"""usage: run_files.py RESOLVER FILE.tflite...

For another release or build of the runtime, which has NumPy but no Penlight. Inputs are in FILE.in.npz, and the
outputs go to FILE.out.npz. It prints a line for each file: empty, or why the file did not run.
"""

import sys

import numpy as np

try:
    from ai_edge_litert import interpreter as litert
except ImportError:
    from tflite_runtime import interpreter as litert

for path in sys.argv[2:]:
    try:
        interpreter = litert.Interpreter(path, experimental_op_resolver_type=litert.OpResolverType[sys.argv[1]])
        np.savez(f"{path}.out.npz", **interpreter.get_signature_runner()(**np.load(f"{path}.in.npz")))
        print(flush=True)
    except (RuntimeError, ValueError) as error:
        print("refused:", *str(error).split(), flush=True)
