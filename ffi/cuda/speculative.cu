// Verifying a chain of draft tokens.

#include <optional>

#include "draw.cuh"
#include "handler.cuh"

namespace {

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

__global__ void verify_chain_greedy(Chains chains, const int* target_tokens, int64_t rows) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + warp_index();
  if (row >= rows) return;
  const int* target = target_tokens + row * chains.length;
  const int accepted =
      chains.count_accepted([&](int i) { return chains.draft(row, i) == target[i]; });
  chains.write_accepted(row, accepted);
  if (lane_index() == 0) chains.tokens[row * chains.length + accepted] = target[accepted];
}

struct Distributions {
  const float* target_probs;
  float* draft_probs;  // Or null.
  const float* uniform;
  const float* uniform_final;
  int vocabulary;
  float threshold_single;
  float threshold_acc;
};

// What the final token is drawn from: `max(target - draft, 0)`, less the rejected token.
template <bool kHasDraft>
struct Residual {
  const float* target;
  const float* draft;  // Or null.
  int size;
  int rejected;  // Or -1.

  template <int kCount>
  __device__ Values<kCount> load(int first) const {
    Values<kCount> x = Row<const float>{target, size}.load<kCount>(first);
    if (kHasDraft && draft) {
      const Values<kCount> drafted = Row<const float>{draft, size}.load<kCount>(first);
#pragma unroll
      for (int i = 0; i < kCount; ++i) x.at[i] -= drafted.at[i];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x.at[i] = offset_of(i) == rejected - first ? 0 : fmaxf(x.at[i], 0);
    }
    return x;
  }
};

template <bool kHasDraft>
__global__ void __launch_bounds__(kThreads, kHasDraft ? 2 : 4)
    verify_chain_sampling(Chains chains, Distributions given) {
  team::Mailbox mailbox;
  const int64_t row = team::row();
  const int size = given.vocabulary;
  const auto start_of = [&](int position) { return (row * chains.length + position) * size; };
  const auto is_token = [&](int id) { return id >= 0 && id < size; };
  const float uniform_final = given.uniform_final[row];

  // Every warp finds this for itself, which is quicker than being told.
  const int accepted = chains.count_accepted([&](int i) {
    const int draft = chains.draft(row, i);
    const float uniform = given.uniform[row * chains.length + i];
    const float p = fmaxf(given.target_probs[start_of(i) + min(max(draft, 0), size - 1)], 0);
    return is_token(draft) &
           ((p >= given.threshold_single) | ((p > 0) & (uniform <= p / given.threshold_acc)));
  });

  const float* target = given.target_probs + start_of(accepted);
  Residual<kHasDraft> residual = {target, nullptr, size, -1};
  if (accepted < chains.length - 1) {
    if (kHasDraft) residual.draft = given.draft_probs + start_of(accepted);
    if (is_token(chains.draft(row, accepted))) residual.rejected = chains.draft(row, accepted);
  }
  const int rejected = residual.rejected;

  if (team::warp() == team::warps() - 1) chains.write_accepted(row, accepted);

  mailbox.await_team();
  Pick segment;
#pragma unroll 1
  for (bool is_retry = false;; is_retry = true) {
    segment = sum_and_pick_segment(residual, true, uniform_final, mailbox);
    if (segment.total > 0 || is_retry) break;
    residual = {target, nullptr, size, -1};  // Nothing was left, so the target stands as it is.
    team::sync();
  }

  if (team::rank() != team::kLeader) return;
  const float remainder = Fraction{uniform_final}(segment.total) - segment.before;
  const int token = pick_token(residual, segment.index, [&](float) { return remainder; });
  if (threadIdx.x > 0) return;
  chains.tokens[row * chains.length + accepted] = token;
  if (kHasDraft && rejected >= 0) {
    given.draft_probs[start_of(accepted) + rejected] = target[rejected];
  }
}

ffi::ErrorOr<Chains> chains_of(Ints candidates, Ints flat_index, Ints tokens, Ints accept_index,
                               Ints num_accepted, int fill) {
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

ffi::Error greedy(cudaStream_t stream, Ints candidates, Ints flat_index, Ints target_tokens,
                  ffi::Result<Ints> tokens, ffi::Result<Ints> accept_index,
                  ffi::Result<Ints> num_accepted, int fill) {
  const auto chains =
      chains_of(candidates, flat_index, *tokens, *accept_index, *num_accepted, fill);
  if (chains.has_error()) return chains.error();
  const int64_t rows = candidates.dimensions()[0];
  RETURN_IF_FAILED(expect_shape("target_tokens", target_tokens, {rows, chains->length}));
  return launch(verify_chain_greedy, dim3((rows + kWarps - 1) / kWarps), kThreads, stream, *chains,
                target_tokens.typed_data(), rows);
}

ffi::Error sampling(cudaStream_t stream, Ints candidates, Ints flat_index, Floats target_probs,
                    Floats uniform, Floats uniform_final, std::optional<Floats> draft_probs,
                    ffi::Result<Ints> tokens, ffi::Result<Ints> accept_index,
                    ffi::Result<Ints> num_accepted,
                    std::optional<ffi::Result<Floats>> new_draft_probs, int fill,
                    float threshold_single, float threshold_acc) {
  const auto chains =
      chains_of(candidates, flat_index, *tokens, *accept_index, *num_accepted, fill);
  if (chains.has_error()) return chains.error();
  RETURN_IF_FAILED(expect_rank("target_probs", target_probs, 3));
  const int64_t rows = candidates.dimensions()[0], length = chains->length;
  const int size = target_probs.dimensions().back();
  RETURN_IF_FAILED(expect(size <= kMaxVocabulary, "the vocabulary", "be at most 2**20"));
  RETURN_IF_FAILED(expect_shape("target_probs", target_probs, {rows, length, size}));
  RETURN_IF_FAILED(expect_shape("uniform", uniform, {rows, length}));
  RETURN_IF_FAILED(expect_shape("uniform_final", uniform_final, {rows}));

  float* draft = draft_probs ? draft_probs->typed_data() : nullptr;
  float* new_draft = new_draft_probs ? (*new_draft_probs)->typed_data() : nullptr;
  RETURN_IF_FAILED(expect(draft == new_draft, "draft_probs", "be aliased to its result"));
  if (draft) RETURN_IF_FAILED(expect_shape("draft_probs", *draft_probs, {rows, length, size}));

  const Distributions given = {target_probs.typed_data(),     draft, uniform.typed_data(),
                               uniform_final.typed_data(),    size,  threshold_single,
                               std::max(threshold_acc, 1e-9f)};
  const auto kernel = draft ? verify_chain_sampling<true> : verify_chain_sampling<false>;

  // One or two blocks to a multiprocessor keep the memory busy. More only add to the waiting.
  int blocks = team_for(size, (draft ? 128 : 256) / rows);
  if (blocks > team::kPortableSize) {
    int largest = 1;
    if (team::kPortableSize > 1) RETURN_IF_FAILED(find_largest_cluster(kernel, kThreads, largest));
    blocks = team_for(size, std::min(blocks, largest));
  }
  return launch(kernel, dim3(rows, blocks), kThreads, stream, *chains, given);
}

}  // namespace

// clang-format off
DEFINE_HANDLER(pallas_ops_verify_chain_greedy, greedy,
               .Arg<Ints>().Arg<Ints>().Arg<Ints>()
               .Ret<Ints>().Ret<Ints>().Ret<Ints>()
               .Attr<int>("fill"));

DEFINE_HANDLER(pallas_ops_verify_chain_sampling, sampling,
               .Arg<Ints>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
               .OptionalArg<Floats>()
               .Ret<Ints>().Ret<Ints>().Ret<Ints>().OptionalRet<Floats>()
               .Attr<int>("fill").Attr<float>("threshold_single").Attr<float>("threshold_acc"));
