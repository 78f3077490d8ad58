"""Count a response's steps under every setting, from one draft at each of its positions."""

import numba
import numpy as np
from numpy.typing import NDArray


# With its types given it compiles on import, and not inside the first progress bar.
@numba.njit("(i4[::1], i4[:, ::1], i4[:, ::1], f4[:, ::1], f8[::1], i8[:, ::1], i8[:, ::1])")  # type: ignore[untyped-decorator]
def count_steps(
    response: NDArray[np.int32],
    drafts: NDArray[np.int32],  # [position, k_max]: the draft that follows that token.
    parents: NDArray[np.int32],  # Likewise.
    confidences: NDArray[np.float32],  # Likewise.
    floors: NDArray[np.float64],  # The values of `min_confidence`.
    steps: NDArray[np.int64],  # [floor, k - 1], added to.
    drafted: NDArray[np.int64],  # Likewise.
) -> None:
    """A smaller k or a higher floor only cuts a draft short, even a tree, so no other is needed."""
    last = len(response) - 1
    k_max = drafts.shape[1]
    right = np.zeros((last, k_max + 1), np.int32)  # Of so many of the draft's first places.
    running = np.ones((last, k_max + 1))  # The root's chance, and then each place's.
    for position in range(last):
        length, reached = 0, -1
        for place in range(k_max):
            parent = parents[position, place]
            running[position, place + 1] = (
                running[position, parent + 1] * confidences[position, place]
            )
            is_next = parent == reached and length < last - position
            if is_next and drafts[position, place] == response[position + 1 + length]:
                length, reached = length + 1, place
            right[position, place + 1] = length
    kept = np.empty(last, np.int64)
    for floor in range(len(floors)):
        for position in range(last):
            length = 0
            while length < k_max and drafts[position, length] >= 0:
                if running[position, length + 1] < floors[floor]:
                    break
                length += 1
            kept[position] = length
        for k in range(1, k_max + 1):
            position = 0
            while position < last:
                length = min(kept[position], k)
                steps[floor, k - 1] += 1
                drafted[floor, k - 1] += length
                position += right[position, length] + 1
