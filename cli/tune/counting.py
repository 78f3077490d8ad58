"""Count a response's steps under every setting, from one draft at each of its positions."""

import numba
import numpy as np
from numpy.typing import NDArray


# The signature makes it compile on import, and not inside the first progress bar.
@numba.njit("(i4[::1], i4[:, ::1], i4[:, ::1], f4[:, ::1], f8[::1], i8[:, ::1], i8[:, ::1])")  # type: ignore[untyped-decorator]
def count_steps(
    response: NDArray[np.int32],
    drafts: NDArray[np.int32],  # [position, k_max]: the draft that follows that token.
    parents: NDArray[np.int32],  # [position, k_max]
    confidences: NDArray[np.float32],  # [position, k_max]
    min_confidences: NDArray[np.float64],  # [threshold]
    steps: NDArray[np.int64],  # in and out: [threshold, k - 1]
    drafted: NDArray[np.int64],  # in and out: [threshold, k - 1]
) -> None:
    """Add a response's steps and drafted tokens to the counts of each setting.

    A smaller k or a higher `min_confidence` only cuts a draft short, even a tree, so the longest
    draft is the only one needed.
    """
    last = len(response) - 1
    k_max = drafts.shape[1]
    accepted = np.zeros((last, k_max + 1), np.int32)  # [position, draft length]
    cumulative = np.ones((last, k_max + 1))  # The probability of the root, and then of each node.
    for position in range(last):
        length, reached = 0, -1
        for node in range(k_max):
            parent = parents[position, node]
            probability = cumulative[position, parent + 1] * confidences[position, node]
            cumulative[position, node + 1] = probability
            is_next = parent == reached and length < last - position
            if is_next and drafts[position, node] == response[position + 1 + length]:
                length, reached = length + 1, node
            accepted[position, node + 1] = length
    kept = np.empty(last, np.int64)
    for threshold in range(len(min_confidences)):
        for position in range(last):
            length = 0
            while length < k_max and drafts[position, length] >= 0:
                if cumulative[position, length + 1] < min_confidences[threshold]:
                    break
                length += 1
            kept[position] = length
        for k in range(1, k_max + 1):
            position = 0
            while position < last:
                length = min(kept[position], k)
                steps[threshold, k - 1] += 1
                drafted[threshold, k - 1] += length
                position += accepted[position, length] + 1
