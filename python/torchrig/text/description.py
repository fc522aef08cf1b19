"""model.json. docs/text-export.md has its keys."""

import json
from dataclasses import asdict, dataclass, field

VERSION = 1


@dataclass
class Description:
    task: str
    max_length: int
    pad_id: int | None = None
    labels: list[str] | None = None
    activation: str | None = None
    normalized: bool | None = None
    prompts: dict[str, str] | None = None
    default_prompt: str | None = None
    stop_ids: list[int] | None = None
    cache: list[int] | None = None
    # For the person who exports, and not in the file.
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        keys = {key: value for key, value in asdict(self).items() if value is not None}
        del keys["notes"]
        return json.dumps({"version": VERSION} | keys, indent=2, ensure_ascii=False) + "\n"
