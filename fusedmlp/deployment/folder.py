"""The files of a saved result. A later format version may add fields; it never drops one."""

import hashlib
import json

FORMAT = "fusedmlp-select"
FORMAT_VERSION = 1
REPORT_FILE = "report.json"
MODEL_FILE = "model.safetensors"
SCALING_FILE = "scaling.json"
ENCODING_FILE = "encoding.json"
RESULT_FILES = (REPORT_FILE, MODEL_FILE, ENCODING_FILE, SCALING_FILE)
PLOT_FILE = "error-against-latency.png"
TRIALS_FOLDER = "trials"


def checksum(name: str, content: bytes) -> str:
    """Of JSON, whatever its line ends, which git may change."""
    if name.endswith(".json"):
        content = json.dumps(json.loads(content)).encode()
    return hashlib.sha256(content).hexdigest()
