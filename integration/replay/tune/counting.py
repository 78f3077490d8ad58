"""Count a response's steps under every setting, from one draft at each of its positions."""

import numba
import numpy as np
from numpy.typing import NDArray


# With its types given it compiles on import, and not inside the first progress bar.
@numba.njit("(i4[::1], i4[:, ::1], f4[:, ::1], f8[::1], i8[:, ::1], i8[:, ::1])")  # type: ignore[untyped-decorator]
def count_steps(
    response: NDArray[np.int32],
    drafts: NDArray[np.int32],  # [position, k_max]: the draft that follows that token.
    confidences: NDArray[np.float32],  # Likewise.
    floors: NDArray[np.float64],  # The values of `min_confidence`.
    steps: NDArray[np.int64],  # [floor, k - 1], added to.
    drafted: NDArray[np.int64],  # Likewise.
) -> None:
    """A smaller k or a higher floor only cuts a draft short, so no other drafts are needed."""
    last = len(response) - 1
    k_max = drafts.shape[1]
    right = np.empty(last, np.int64)
    for position in range(last):
        length = 0
        while (
            length < min(k_max, last - position)
            and drafts[position, length] == response[position + 1 + length]
        ):
            length += 1
        right[position] = length
    kept = np.empty(last, np.int64)
    for floor in range(len(floors)):
        for position in range(last):
            length, confidence = 0, 1.0
            while length < k_max and drafts[position, length] >= 0:
                confidence *= confidences[position, length]
                if confidence < floors[floor]:
                    break
                length += 1
            kept[position] = length
        for k in range(1, k_max + 1):
            position = 0
            while position < last:
                length = min(kept[position], k)
                steps[floor, k - 1] += 1
                drafted[floor, k - 1] += length
                position += min(right[position], length) + 1
