"""Token sequences laid out in one row, so that a beginning which several have in common is there once."""

from collections.abc import Sequence

import numpy as np

from flowbal.records import Tokens

ROW_MULTIPLE = 32  # matrix products on a CPU are half again as fast when no tile is left ragged


def common_length(first: Tokens, second: Tokens) -> int:
    size = min(len(first), len(second))
    return int(np.append(first[:size] != second[:size], True).argmax())


class Forest:
    """The row runs depth first, so token j is visible to token i exactly when j <= i < reach[j]."""

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        self.paths = [np.arange(0)] * len(sequences)  # for each sequence, where its tokens are in the row
        self.branches: list[tuple[np.ndarray, int]] = []  # in the row's order: a path, and how many tokens it adds
        previous, path, end = sequences[0][:0], np.arange(0), 0
        for number in sorted(range(len(sequences)), key=lambda number: sequences[number].tobytes()):
            sequence = sequences[number]
            shared = common_length(previous, sequence)
            added = len(sequence) - shared
            self.paths[number] = path = np.concatenate([path[:shared], np.arange(end, end + added)])
            if added:
                self.branches.append((path, added))
            previous = sequence
            end += added
        if blanks := -end % ROW_MULTIPLE:
            self.branches.append((np.arange(end, end + blanks), blanks))
        self.tokens, self.positions, self.reach = np.zeros((3, end + blanks), np.int64)
        for sequence, path in zip(sequences, self.paths, strict=True):
            self.tokens[path] = sequence
        for path, _ in self.branches:
            self.positions[path], self.reach[path] = np.arange(len(path)), path[-1] + 1
