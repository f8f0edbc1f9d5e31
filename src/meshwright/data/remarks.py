"""What the user is told about rows that were not learned exactly as they were written."""

from dataclasses import dataclass, field
from typing import Literal

MAX_UNUSED = 200
Note = Literal[
    "marked",
    "dropped",
    "accepted",
    "earlier_reasoning",
    "context_reasoning",
    "no_call_name",
    "no_end_token",
    "marks_differ",
    "padded_arguments",
    "no_prompt",
]

# A cache entry stores its counts under these keys.
NOTES: dict[Note, str] = {
    "marked": "dropped, because the row is marked as not to be learned",
    "dropped": 'dropped, because the chat template cannot write all of the row (data.left_out = "drop")',
    "accepted": 'kept without a part that the chat template leaves out (data.left_out = "accept")',
    "earlier_reasoning": (
        "an earlier answer is learned without its reasoning, which the chat template drops; "
        'data.learn_turns = "last" learns only the last turn, and "each" makes a row of each'
    ),
    "context_reasoning": "the chat template drops the reasoning of an earlier answer that is not learned",
    "no_call_name": "the chat template writes a call's arguments, but not the name of its function",
    "no_end_token": "an answer is learned without an end token, since the chat template gives it none",
    "marks_differ": (
        "the chat template's {% generation %} marks leave out some of the assistant's text, or take in "
        "another role's; they were obeyed"
    ),
    "padded_arguments": (
        "a call's null arguments were taken for a table's padding and removed; "
        "arguments that are saved as a JSON string keep them"
    ),
    "no_prompt": (
        "the pair has no prompt, and its answers begin differently; if another column holds the prompt, "
        "name it in data.columns"
    ),
}


@dataclass(slots=True)
class Remarks:
    """The remarks on one row."""

    notes: set[Note] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)
    """The columns and keys that hold a value and had no effect. A message's key is `messages.KEY`."""

    def take(self) -> "Remarks | None":
        """Remove and return the remarks so far, if there are any."""
        if not (self.notes or self.unused):
            return None
        taken, self.notes, self.unused = Remarks(self.notes, self.unused), set(), set()
        return taken


@dataclass
class Tally:
    """The remarks on the rows of a source."""

    notes: dict[Note, int] = field(default_factory=dict)
    """The number of rows that have each note."""
    unused: list[str] = field(default_factory=list)

    def add(self, remarks: Remarks) -> None:
        for note in remarks.notes:
            self.notes[note] = self.notes.get(note, 0) + 1
        if remarks.unused and len(self.unused) < MAX_UNUSED:
            names = {name[:100] for name in remarks.unused}
            self.unused = sorted(names.union(self.unused))[:MAX_UNUSED]

    def note_lines(self) -> list[str]:
        counts = ((self.notes[note], text) for note, text in NOTES.items() if note in self.notes)
        return [f"{count:,} {'row' if count == 1 else 'rows'}: {text}." for count, text in counts]
