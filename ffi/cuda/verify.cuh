// What the verifiers of chains and of trees share: their candidates, and drawing the final token.
#pragma once

#include "batch.cuh"
#include "draw.cuh"

// The candidates of every row, and where their verdicts go.
struct Chains {
  const int* candidates;
  const int* flat_index;
  int* tokens;
  int* accept_index;
  int* num_accepted;
  int length;
  int fill;

  __device__ int draft(int64_t row, int position) const {
    return candidates[row * length + position + 1];
  }

  // A whole warp counts the drafts before the first that `accepts(position)` does not.
  template <class Accepts>
  __device__ int count_accepted(Accepts accepts) const {
    for (int start = 0;; start += kWarpSize) {
      const int position = start + lane_index();
      const unsigned stops = __ballot_sync(kAllLanes, position >= length - 1 || !accepts(position));
      if (stops) return start + __ffs(stops) - 1;
    }
  }

  // A whole warp writes a row's verdict, all but its final token.
  __device__ void write_accepted(int64_t row, int accepted) const {
#pragma unroll 1
    for (int i = lane_index(); i < length; i += kWarpSize) {
      const int64_t at = row * length + i;
      const int index = i <= accepted ? flat_index[at] : fill;
      if (i != accepted) tokens[at] = i < accepted ? draft(row, i) : fill;
      accept_index[at] = index;
    }
    if (lane_index() == 0) num_accepted[row] = accepted;
  }
};

// The whole team draws from `residual`, or from `target` if that leaves no mass. The leader's
// threads get the token, and all others -1.
template <class Weights>
__device__ int draw_final(Weights residual, const Weights& target, float uniform,
                          team::Mailbox& mailbox) {
  mailbox.await_team();
  Pick segment;
#pragma unroll 1
  for (bool is_retry = false;; is_retry = true) {
    segment = sum_and_pick_segment(residual, true, uniform, mailbox);
    if (segment.total > 0 || is_retry) break;
    residual = target;
    team::sync();
  }
  if (team::rank() != team::kLeader) return -1;
  const float remainder = Fraction{uniform}(segment.total) - segment.before;
  return pick_token(residual, segment.index, [&](float) { return remainder; });
}

inline ffi::ErrorOr<Chains> chains_of(Ints candidates, Ints flat_index, Ints tokens,
                                      Ints accept_index, Ints num_accepted, int fill) {
  const ffi::Error error = [&] {
    RETURN_IF_FAILED(expect_rank("candidates", candidates, 2));
    const int64_t rows = candidates.dimensions()[0], length = candidates.dimensions()[1];
    RETURN_IF_FAILED(expect_shape("flat_index", flat_index, {rows, length}));
    RETURN_IF_FAILED(expect_shape("tokens", tokens, {rows, length}));
    RETURN_IF_FAILED(expect_shape("accept_index", accept_index, {rows, length}));
    return expect_shape("num_accepted", num_accepted, {rows});
  }();
  if (error.failure()) return ffi::Unexpected(error);
  return Chains{candidates.typed_data(),
                flat_index.typed_data(),
                tokens.typed_data(),
                accept_index.typed_data(),
                num_accepted.typed_data(),
                static_cast<int>(candidates.dimensions()[1]),
                fill};
}

// Checks the probabilities after each candidate, and the uniform for each row's final token.
inline ffi::Error expect_target(Ints candidates, Floats target_probs, Floats uniform_final) {
  RETURN_IF_FAILED(expect_rank("target_probs", target_probs, 3));
  const int64_t rows = candidates.dimensions()[0], length = candidates.dimensions()[1];
  const int size = target_probs.dimensions().back();
  RETURN_IF_FAILED(expect(size <= kMaxVocabulary, "the vocabulary", "be at most 2**20"));
  RETURN_IF_FAILED(expect_shape("target_probs", target_probs, {rows, length, size}));
  return expect_shape("uniform_final", uniform_final, {rows});
}
