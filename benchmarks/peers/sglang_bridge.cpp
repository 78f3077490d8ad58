// C functions over SGLang's n-gram corpus, for sglang_peer.py.
#include <algorithm>

#include "ngram.h"

using sglang::ngram::Ngram;

static std::vector<std::vector<int32_t>> split(const int32_t* tokens, const int64_t* ends, int rows) {
  std::vector<std::vector<int32_t>> parts;
  for (int row = 0; row < rows; ++row) {
    parts.emplace_back(tokens + (row ? ends[row - 1] : 0), tokens + ends[row]);
  }
  return parts;
}

extern "C" {

Ngram* corpus_new(int capacity, int depth, int breadth, int nodes) {
  sglang::ngram::Param param;
  param.min_bfs_breadth = 1;
  param.max_bfs_breadth = breadth;
  param.max_trie_depth = depth;
  param.draft_token_num = nodes;
  param.match_type = "BFS";
  return new Ngram(capacity, param);
}

void corpus_free(Ngram* corpus) { delete corpus; }

void corpus_forget(Ngram* corpus, int64_t request) { corpus->eraseMatchState({request}); }

void corpus_insert(Ngram* corpus, const int32_t* tokens, const int64_t* ends, int rows) {
  corpus->asyncInsert(split(tokens, ends, rows));
}

void corpus_match(Ngram* corpus, const int32_t* tokens, const int64_t* ends, int rows,
                  const int64_t* requests, const int64_t* lengths, int32_t* nodes, uint8_t* masks) {
  corpus->synchronize();
  auto trees = corpus->batchMatch({requests, requests + rows}, split(tokens, ends, rows),
                                  {lengths, lengths + rows});
  std::ranges::copy(trees.token, nodes);
  std::ranges::copy(trees.mask, masks);
}
}
