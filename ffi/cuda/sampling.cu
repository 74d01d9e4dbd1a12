// Sampling from filtered logits, and the distribution that it draws from.
//
// A team of blocks surveys the row. Its leader then tries to finish alone, and the team only goes
// on if the filters keep too many tokens for that. Neither the way taken nor any sum depends on the
// size of the team, so a row gives the same result in any batch.

#include "handler.cuh"
#include "shortlist.cuh"
#include "survey.cuh"
#include "thresholds.cuh"

namespace {

// One value for each row, or one for all.
template <class T>
struct PerRow {
  const T* data;
  bool is_shared;

  __device__ T operator[](int64_t row) const { return data[is_shared ? 0 : row]; }
};

struct Batch {
  const void* logits;
  int vocabulary;
  PerRow<float> temperature;
  PerRow<int> top_k;
  PerRow<float> top_p;
  PerRow<float> min_p;
  const float* uniforms;  // Null, like `tokens`, when `probs` is not.
  int* tokens;
  float* probs;
};

template <class T>
__device__ void write_probs(const Row<const T>& row, const Outcome& outcome, bool is_one_hot,
                            float own_max, float* probs) {
  const bool has_mass = outcome.weigh(own_max) > 0;
  const float normaliser = 1 / outcome.total;
  for_own_segments(row.size, [&](int first) {
    Values<kPerLane> p = {};
    if (is_one_hot) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) p.at[i] = offset_of(i) == outcome.token - first;
    } else if (has_mass) {
      p = outcome.weigh(row.template load<kPerLane>(first));
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) p.at[i] *= normaliser;
    }
    Row<float>{probs, row.size}.store(first, p);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4) filter_and_draw(Batch batch) {
  __shared__ Outcome from_leader;
  team::Mailbox mailbox;
  const int64_t i = team::row();
  const int size = batch.vocabulary;
  const Row<const T> row = {static_cast<const T*>(batch.logits) + i * size, size};
  float2 uniform = {0, 0};
  if (batch.uniforms) uniform = {batch.uniforms[2 * i], batch.uniforms[2 * i + 1]};
  const Settings settings =
      Settings::of(batch.temperature[i], batch.top_k[i], batch.top_p[i], batch.min_p[i], size);
  if (settings.is_greedy) uniform = {0, 0};  // Which picks the first of the best.

  const float own_max = survey(row, settings, mailbox);
  if (team::rank() == team::kLeader) {
    const Outcome outcome = draw_alone(row, settings, uniform);
    if (warp_index() == 0) team::broadcast(mailbox, from_leader, outcome);
  }
  mailbox.receive(sizeof(Outcome));
  Outcome outcome = from_leader;
  if (outcome.token == Outcome::kUndecided) {
    outcome = draw_together(row, settings, uniform, own_max, outcome, mailbox);
  }

  if (batch.probs) {
    const bool is_one_hot = settings.is_greedy || outcome.total == 0;
    write_probs(row, outcome, is_one_hot, own_max, batch.probs + i * size);
  } else if (team::rank() == team::kLeader && threadIdx.x == 0) {
    batch.tokens[i] = outcome.token;
  }
}

// Completes `batch`, whose results have been checked against `logits`, and launches on it.
ffi::Error run(cudaStream_t stream, Batch batch, ffi::AnyBuffer logits, Floats temperature,
               Ints top_k, Floats top_p, Floats min_p) {
  const int64_t rows = logits.dimensions()[0];
  batch.logits = logits.untyped_data();
  batch.vocabulary = logits.dimensions()[1];
  RETURN_IF_FAILED(
      expect(batch.vocabulary <= kMaxVocabulary, "the vocabulary", "be at most 2**20"));

  const auto bind = [&](const char* name, auto buffer, auto& setting) {
    setting = {buffer.typed_data(), buffer.dimensions().size() == 0};
    return setting.is_shared ? ffi::Error::Success() : expect_shape(name, buffer, {rows});
  };
  RETURN_IF_FAILED(bind("temperature", temperature, batch.temperature));
  RETURN_IF_FAILED(bind("top_k", top_k, batch.top_k));
  RETURN_IF_FAILED(bind("top_p", top_p, batch.top_p));
  RETURN_IF_FAILED(bind("min_p", min_p, batch.min_p));

  const int most = std::min(rows <= 32 ? 8 : 4, team::kPortableSize);  // All fit on the GPU at 64.
  const dim3 grid(rows, team_for(batch.vocabulary, most));
  switch (logits.element_type()) {
    case ffi::F32:
      return launch(filter_and_draw<float>, grid, kThreads, stream, batch);
    case ffi::BF16:
      return launch(filter_and_draw<Bfloat16>, grid, kThreads, stream, batch);
    case ffi::F16:
      return launch(filter_and_draw<Float16>, grid, kThreads, stream, batch);
    default:
      return expect(false, "logits", "be float32, bfloat16 or float16");
  }
}

ffi::Error sample(cudaStream_t stream, ffi::AnyBuffer logits, Floats uniforms, Floats temperature,
                  Ints top_k, Floats top_p, Floats min_p, ffi::Result<Ints> tokens) {
  RETURN_IF_FAILED(expect_rank("logits", logits, 2));
  RETURN_IF_FAILED(expect_shape("uniforms", uniforms, {logits.dimensions()[0], 2}));
  RETURN_IF_FAILED(expect_shape("tokens", *tokens, {logits.dimensions()[0]}));
  Batch batch = {};
  batch.uniforms = uniforms.typed_data();
  batch.tokens = tokens->typed_data();
  return run(stream, batch, logits, temperature, top_k, top_p, min_p);
}

ffi::Error sampling_probs(cudaStream_t stream, ffi::AnyBuffer logits, Floats temperature,
                          Ints top_k, Floats top_p, Floats min_p, ffi::Result<Floats> probs) {
  RETURN_IF_FAILED(expect_rank("logits", logits, 2));
  RETURN_IF_FAILED(expect_shape("probs", *probs, {logits.dimensions()[0], logits.dimensions()[1]}));
  Batch batch = {};
  batch.probs = probs->typed_data();
  return run(stream, batch, logits, temperature, top_k, top_p, min_p);
}

}  // namespace

// clang-format off
DEFINE_HANDLER(pallas_ops_sample, sample,
               .Arg<ffi::AnyBuffer>().Arg<Floats>()
               .Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>()
               .Ret<Ints>());

DEFINE_HANDLER(pallas_ops_sampling_probs, sampling_probs,
               .Arg<ffi::AnyBuffer>()
               .Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>()
               .Ret<Floats>());
