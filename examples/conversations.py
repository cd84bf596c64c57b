"""Makes the demo's conversations. They are not real ones: each asks for a passage of Python's own documentation."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

QUESTIONS = [
    "What does Python's documentation say about {}?",
    "Tell me something about {} in Python.",
    "I am learning Python. Can you explain {}?",
    "How should I think about {}?",
]
SHORTEST, LONGEST = 80, 350  # Characters, so that a conversation fits the demo's seq_len.


def conversations() -> Iterator[list[dict[str, str]]]:
    choices, seen = random.Random(0), set()
    for topic, text in sorted(topics.items()):
        for paragraph in text.split("\n\n"):
            answer = " ".join(paragraph.split())
            if SHORTEST <= len(answer) <= LONGEST and answer[0].isupper() and answer not in seen:
                seen.add(answer)  # Several topics quote the same sections.
                question = choices.choice(QUESTIONS).format(topic.replace("-", " "))
                yield [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_conversations(path: Path = Path("build/conversations.jsonl")) -> None:
    content = "".join(json.dumps({"messages": messages}) + "\n" for messages in conversations()).encode()
    if not path.exists() or path.read_bytes() != content:  # A server may be reading it.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


if __name__ == "__main__":
    write_conversations()
