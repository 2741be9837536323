import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_the_stubs_are_those_of_the_proto(tmp_path):
    subprocess.run(["make", "--silent", "proto", f"PROTO_OUT={tmp_path}"], cwd=ROOT, check=True)
    generated = list(tmp_path.rglob("*_pb2*"))
    assert len(generated) == 4
    for path in generated:
        assert path.read_text() == (ROOT / "proto" / path.relative_to(tmp_path)).read_text()
