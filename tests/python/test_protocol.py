"""Each request of the supervisor fits every worker's function of its name. Some are made only where there is a GPU."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROTOCOLS = {
    "worker/candidate.py": "judge/protocol/{candidate,calls,torch}",
    "worker/npu_candidate.py": "judge/protocol/{candidate,calls,torch,ascend}",
    "worker/reference.py": "judge/protocol/{reference,calls,torch}",
    "pallas/candidate.py": "judge/protocol/{candidate,calls,jax}",
    "pallas/reference.py": "judge/protocol/{reference,calls,jax}",
    "tuning/builder.py": "search/tuning/{protocol}",
    "tuning/timer.py": "search/tuning/{protocol}",
    "pallas/timer.py": "search/tuning/{protocol}",
}


def requests_in(headers):
    folder, names = headers.rstrip("}").split("{")
    found = defaultdict(list)
    for name in names.split(","):
        text = re.sub(r"<[^()]*>", "", (ROOT / "src" / folder / f"{name}.h").read_text())
        for handler, rest in re.findall(r'KW_REQUEST\("(\w+)",([^)]*)\)', text):
            found[handler].append({it.strip() for it in rest.split(",")[1:]})
    return found


@pytest.mark.parametrize("worker", PROTOCOLS)
def test_a_handler_takes_the_fields_of_its_request(worker):
    requests = requests_in(PROTOCOLS[worker])
    tree = ast.parse((ROOT / "python/kernelwright" / worker).read_text())
    handlers = [it for it in tree.body if isinstance(it, ast.FunctionDef) and it.name in requests]
    assert handlers
    for handler in handlers:
        names = [it.arg for it in handler.args.args]
        required = set(names[: len(names) - len(handler.args.defaults)])
        for fields in requests[handler.name]:
            assert required <= fields and (handler.args.kwarg or fields <= set(names)), handler.name
