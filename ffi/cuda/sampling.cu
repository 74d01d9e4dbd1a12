// Sampling from filtered logits, and the distribution that it draws from.

#include "draw.cuh"
#include "filters.cuh"
#include "handler.cuh"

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

  template <class T>
  __device__ FilteredRow<T> filter_row(int64_t row) const {
    return filter<T>({static_cast<const T*>(logits) + row * vocabulary, vocabulary},
                     {temperature[row], top_k[row], top_p[row], min_p[row]});
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, MIN_BLOCKS)
    sample(Batch batch, const float2* uniforms, int* tokens) {
  float2 uniform = uniforms[team::row()];
  const auto [weights, has_mass] = batch.filter_row<T>(team::row());
  if (weights.is_greedy) uniform = {0, 0};

  const Pick segment = pick_segment(weights, has_mass, uniform.x);
  if (team::rank() > 0) return;
  const int token =
      pick_token(weights, segment.index, [&](float total) { return uniform.y * total; });
  if (threadIdx.x == 0) tokens[team::row()] = token;
}

template <class T>
__global__ void __launch_bounds__(kThreads, MIN_BLOCKS) sampling_probs(Batch batch, float* probs) {
  const FilteredRow<T> filtered = batch.filter_row<T>(team::row());
  const Filtered<T>& weights = filtered.weights;
  const Pick segment = pick_segment(weights, filtered.has_mass, 0);
  const int argmax =
      weights.is_greedy ? pick_token(weights, segment.index, [](float) { return 0.f; }) : -1;

  const Row<float> out = {probs + team::row() * weights.size, weights.size};
  const float normaliser = 1 / segment.total;
  for_own_segments(out.size, [&](int first) {
    Values<kPerLane> p = {};
    if (weights.is_greedy) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) p.at[i] = offset_of(i) == argmax - first;
    } else if (filtered.has_mass) {
      p = weights.template load<kPerLane>(first);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) p.at[i] *= normaliser;
    }
    out.store(first, p);
  });
}

// Checks the operands that both handlers have, and calls `run(T{}, batch, grid)`.
template <class Run>
ffi::Error with_batch(ffi::AnyBuffer logits, Floats temperature, Ints top_k, Floats top_p,
                      Floats min_p, Run run) {
  RETURN_IF_FAILED(expect_rank("logits", logits, 2));
  const int64_t rows = logits.dimensions()[0];
  const int size = logits.dimensions()[1];
  RETURN_IF_FAILED(expect(size <= kMaxVocabulary, "the vocabulary", "be at most 2**20"));

  Batch batch = {logits.untyped_data(), size};
  const auto bind = [&](const char* name, auto buffer, auto& setting) {
    setting = {buffer.typed_data(), buffer.dimensions().size() == 0};
    return setting.is_shared ? ffi::Error::Success() : expect_shape(name, buffer, {rows});
  };
  RETURN_IF_FAILED(bind("temperature", temperature, batch.temperature));
  RETURN_IF_FAILED(bind("top_k", top_k, batch.top_k));
  RETURN_IF_FAILED(bind("top_p", top_p, batch.top_p));
  RETURN_IF_FAILED(bind("min_p", min_p, batch.min_p));

  const dim3 grid = grid_of_teams(rows, size);
  switch (logits.element_type()) {
    case ffi::F32:
      return run(float{}, batch, grid);
    case ffi::BF16:
      return run(Bfloat16{}, batch, grid);
    case ffi::F16:
      return run(Float16{}, batch, grid);
    default:
      return expect(false, "logits", "be float32, bfloat16 or float16");
  }
}

ffi::Error sample_handler(cudaStream_t stream, ffi::AnyBuffer logits, Floats uniforms,
                          Floats temperature, Ints top_k, Floats top_p, Floats min_p,
                          ffi::Result<Ints> tokens) {
  return with_batch(logits, temperature, top_k, top_p, min_p, [&](auto type, Batch batch, dim3 grid) {
    RETURN_IF_FAILED(expect_shape("uniforms", uniforms, {grid.x, 2}));
    RETURN_IF_FAILED(expect_shape("tokens", *tokens, {grid.x}));
    return launch(sample<decltype(type)>, grid, kThreads, stream, batch,
                  static_cast<const float2*>(uniforms.untyped_data()), tokens->typed_data());
  });
}

ffi::Error probs_handler(cudaStream_t stream, ffi::AnyBuffer logits, Floats temperature, Ints top_k,
                         Floats top_p, Floats min_p, ffi::Result<Floats> probs) {
  return with_batch(logits, temperature, top_k, top_p, min_p, [&](auto type, Batch batch, dim3 grid) {
    RETURN_IF_FAILED(expect_shape("probs", *probs, {grid.x, batch.vocabulary}));
    return launch(sampling_probs<decltype(type)>, grid, kThreads, stream, batch, probs->typed_data());
  });
}

}  // namespace

DEFINE_HANDLER(pallas_ops_sample, sample_handler,
               .Arg<ffi::AnyBuffer>().Arg<Floats>()
               .Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>()
               .Ret<Ints>());

DEFINE_HANDLER(pallas_ops_sampling_probs, probs_handler,
               .Arg<ffi::AnyBuffer>()
               .Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>()
               .Ret<Floats>());
