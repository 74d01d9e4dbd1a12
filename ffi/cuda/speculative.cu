// Verifying a chain of draft tokens.

#include <optional>

#include "verify.cuh"

namespace {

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

// What the final token is drawn from: `max(target - draft, 0)`, less the rejected token. With
// `kIsMass`, an entry of `draft` that is NaN or negative counts as 0.
template <bool kHasDraft, bool kIsMass = false>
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
      for (int i = 0; i < kCount; ++i) x.at[i] -= kIsMass ? fmaxf(drafted.at[i], 0) : drafted.at[i];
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

  const int token = draw_final(residual, {target, nullptr, size, -1}, uniform_final, mailbox);
  if (token < 0 || threadIdx.x > 0) return;
  chains.tokens[row * chains.length + accepted] = token;
  if (kHasDraft && rejected >= 0) {
    given.draft_probs[start_of(accepted) + rejected] = target[rejected];
  }
}

template <bool kHasDraft>
__global__ void __launch_bounds__(kThreads, kHasDraft ? 2 : 4)
    verify_chain_rejection(Chains chains, Distributions given, int64_t draft_rows) {
  team::Mailbox mailbox;
  const int64_t row = team::row(), size = given.vocabulary;
  const auto target = [&](int i) { return given.target_probs + (row * chains.length + i) * size; };
  const auto drafted = [&](int i) { return given.draft_probs + (row * draft_rows + i) * size; };
  const auto is_drawn = [&](int i) {
    return i < chains.length - 1 && chains.draft(row, i) >= 0 && chains.draft(row, i) < size;
  };

  const int accepted = chains.count_accepted([&](int i) {
    if (!is_drawn(i)) return false;
    const int draft = chains.draft(row, i);
    const float d = kHasDraft ? fmaxf(drafted(i)[draft], 0) : 1;
    return given.uniform[row * chains.length + i] * d < fmaxf(target(i)[draft], 0);
  });
  if (team::warp() == team::warps() - 1) chains.write_accepted(row, accepted);

  const Residual<kHasDraft, true> whole = {target(accepted), nullptr, given.vocabulary, -1};
  auto residual = whole;
  if (is_drawn(accepted)) {
    if (kHasDraft) residual.draft = drafted(accepted);
    residual.rejected = chains.draft(row, accepted);
  }
  const int token = draw_final(residual, whole, given.uniform_final[row], mailbox);
  if (token >= 0 && threadIdx.x == 0) chains.tokens[row * chains.length + accepted] = token;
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
  RETURN_IF_FAILED(expect_target(candidates, target_probs, uniform_final));
  const int64_t rows = candidates.dimensions()[0], length = chains->length;
  const int size = target_probs.dimensions().back();
  RETURN_IF_FAILED(expect_shape("uniform", uniform, {rows, length}));

  float* draft = draft_probs ? draft_probs->typed_data() : nullptr;
  float* new_draft = new_draft_probs ? (*new_draft_probs)->typed_data() : nullptr;
  RETURN_IF_FAILED(expect(draft == new_draft, "draft_probs", "be aliased to its result"));
  if (draft) RETURN_IF_FAILED(expect_shape("draft_probs", *draft_probs, {rows, length, size}));

  const Distributions given = {target_probs.typed_data(),     draft, uniform.typed_data(),
                               uniform_final.typed_data(),    size,  threshold_single,
                               std::max(threshold_acc, 1e-9f)};
  const auto kernel = draft ? verify_chain_sampling<true> : verify_chain_sampling<false>;
  return launch_teams(kernel, rows, size, draft ? 2 : 1, stream, *chains, given);
}

ffi::Error rejection(cudaStream_t stream, Ints candidates, Ints flat_index, Floats target_probs,
                     Floats uniform, Floats uniform_final, std::optional<Floats> draft_probs,
                     ffi::Result<Ints> tokens, ffi::Result<Ints> accept_index,
                     ffi::Result<Ints> num_accepted, int fill) {
  const auto chains =
      chains_of(candidates, flat_index, *tokens, *accept_index, *num_accepted, fill);
  if (chains.has_error()) return chains.error();
  RETURN_IF_FAILED(expect_target(candidates, target_probs, uniform_final));
  const int64_t rows = candidates.dimensions()[0], length = chains->length;
  const int size = target_probs.dimensions().back();
  RETURN_IF_FAILED(expect_shape("uniform", uniform, {rows, length}));

  int64_t draft_rows = length;
  if (draft_probs) {
    RETURN_IF_FAILED(expect_rank("draft_probs", *draft_probs, 3));
    draft_rows -= draft_probs->dimensions()[1] < length;
    RETURN_IF_FAILED(expect_shape("draft_probs", *draft_probs, {rows, draft_rows, size}));
  }
  float* draft = draft_probs ? draft_probs->typed_data() : nullptr;
  const Distributions given = {target_probs.typed_data(), draft, uniform.typed_data(),
                               uniform_final.typed_data(), size};
  const auto kernel = draft ? verify_chain_rejection<true> : verify_chain_rejection<false>;
  return launch_teams(kernel, rows, size, draft ? 2 : 1, stream, *chains, given, draft_rows);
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

DEFINE_HANDLER(pallas_ops_verify_chain_rejection, rejection,
               .Arg<Ints>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
               .OptionalArg<Floats>()
               .Ret<Ints>().Ret<Ints>().Ret<Ints>()
               .Attr<int>("fill"));
