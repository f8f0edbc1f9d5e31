"""From rows to cached token ids, and from those to sequences. No torch."""
