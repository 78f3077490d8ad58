"""Decode the records that open a request. Each function returns False if one is malformed."""

from ngramd.daemon.drafters.suffix.requests import start_request
from ngramd.daemon.worker.requests import make_suffix, open_request, suffix_of
from ngramd.daemon.worker.state import ServedRequest, WorkerState
from ngramd.shm.limits import HISTORY_LEN_MAX, LOOKUP_LEN_MAX
from ngramd.shm.namespaces import KEY_WORDS, NAMESPACE_WORDS_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.wire.lane import Port, take
from ngramd.shm.wire.records import MIN_CONFIDENCE_SCALE, OPEN_NGRAM_WORDS, OPEN_SUFFIX_WORDS


@kernel
def open_ngram(state: WorkerState, request: ServedRequest, port: Port, size: int) -> bool:
    history_len, len_min, len_max, latest = take(port), take(port), take(port), take(port)
    if size != OPEN_NGRAM_WORDS or not 0 <= history_len <= HISTORY_LEN_MAX:
        return False
    if not 1 <= len_min <= len_max <= LOOKUP_LEN_MAX:
        return False
    open_request(state, request, history_len)
    request.index.len_min = len_min
    request.index.len_max = len_max
    request.index.latest = latest != 0
    return True


@kernel
def open_suffix(state: WorkerState, request: ServedRequest, port: Port, size: int) -> bool:
    history_len, prompt_len, stored_len = take(port), take(port), take(port)
    min_confidence, has_prediction, is_patient = take(port), take(port), take(port)
    namespace_size = size - OPEN_SUFFIX_WORDS
    if not 0 <= prompt_len <= stored_len <= history_len <= HISTORY_LEN_MAX:
        return False
    if namespace_size != 0 and not KEY_WORDS < namespace_size <= NAMESPACE_WORDS_MAX:
        return False
    open_request(state, request, history_len)
    if not make_suffix(state, request):
        port.read += namespace_size
        return True
    request.is_patient = is_patient != 0
    suffix = suffix_of(request)
    start_request(suffix, prompt_len, stored_len, has_prediction != 0)
    suffix.min_confidence = min_confidence / MIN_CONFIDENCE_SCALE
    suffix.namespace.size = namespace_size
    for index in range(namespace_size):
        suffix.namespace.words[index] = take(port)
    state.is_corpus_used |= namespace_size > 0
    return True
