"""The folder of lowered programs, which many hosts and JAX versions share."""

import json
import re
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from opdiff.engine.lowering.stablehlo import partitions
from opdiff.errors import Refusal
from opdiff.names import file_name

_HEADER = "// opdiff "
_THROUGH_TF = "-jax2tf"


@dataclass(frozen=True)
class Lowering:
    host: str
    jax: str
    meaning: str
    """The op's revision and parameters. An edit to the catalogue must never look like a change in JAX."""
    text: str

    def is_comparable(self, other: "Lowering") -> bool:
        """A collective over four devices is another program than one over eight."""
        ours, theirs = ((one.meaning, _THROUGH_TF in one.host, partitions(one.text)) for one in (self, other))
        return ours == theirs


def store(folder: Path, target: str, ours: Lowering) -> dict[str, Lowering]:
    """Store ours, and return what was there for this target, by the name that each file now has."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"for_{target}_on_{ours.host}.mlir"

    def of_version(version: str) -> Path:
        return path.with_suffix(f".{file_name(f'jax_{version}')}.mlir")

    if path.exists() and (there := _read(path, ours)).jax != ours.jax:
        path.replace(of_version(there.jax))
    others = {one.name: _read(one, ours) for one in sorted(folder.glob(f"for_{target}_on_*.mlir"))}
    facts = {key: value for key, value in asdict(ours).items() if key in ("jax", "meaning")}
    draft = folder / f".{uuid.uuid4().hex}.partial"
    draft.write_text(f"{_HEADER}{json.dumps(facts)}\n{ours.text}", encoding="utf-8")
    draft.replace(path)
    of_version(ours.jax).unlink(missing_ok=True)
    return {name: other for name, other in others.items() if ours.is_comparable(other)}


def lowered_elsewhere(folder: Path, target: str, ours: Lowering) -> Lowering | None:
    """For a target that refuses the case here."""
    others = (_read(path, ours) for path in sorted(folder.glob(f"for_{target}_on_*.mlir")))
    return next((other for other in others if replace(ours, text=other.text).is_comparable(other)), None)


def _read(path: Path, ours: Lowering) -> Lowering:
    """A file with no header of opdiff's is taken to hold the same case."""
    try:
        text = path.read_text("utf-8-sig")
        header = re.match(rf"\s*{_HEADER}(.*)\n", text)
        facts = json.loads(header[1]) if header else {"jax": "unknown", "meaning": ours.meaning}
        host = path.name.partition("_on_")[2].partition(".")[0]
        return Lowering(host, str(facts["jax"]), str(facts["meaning"]), text)
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(f"the lowering {path} is damaged ({error}). Remove it.") from error
