// Sampling from filtered logits, and the distribution that it draws from.
//
// A team of blocks surveys the row. Its leader then tries to finish alone, and the team only goes
// on if the filters keep too many tokens for that. Neither the way taken nor any sum depends on the
// size of the team, so a row gives the same result in any batch.

#include "batch.cuh"
#include "shortlist.cuh"
#include "survey.cuh"
#include "threefry.cuh"
#include "thresholds.cuh"

namespace {

struct Words {
  uint32_t high, low;
};

struct Batch {
  int vocabulary;
  PerRow<float> temperature;
  PerRow<int> top_k;
  PerRow<float> top_p;
  PerRow<float> min_p;
  const uint32_t* chance;  // Two words for each row. Null, like `tokens`, when `probs` is not.
  bool has_keys;           // Whether those are a key, or the bits of two uniforms.
  int* tokens;
  float* probs;

  // A kernel loads these first and uses them last, so that its logits do not wait for them.
  __device__ Words words(int64_t row) const {
    return chance ? Words{chance[2 * row], chance[2 * row + 1]} : Words{};
  }

  // Zeros pick the first of the best.
  __device__ float2 uniforms(Words words, const Settings& settings) const {
    const auto [a, b] = words;
    if (settings.is_greedy) return {0, 0};
    if (has_keys) return {uniform_of(a, b, 0), uniform_of(a, b, 1)};
    return {__uint_as_float(a), __uint_as_float(b)};
  }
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
__global__ void __launch_bounds__(kThreads, 4) filter_and_draw(const T* logits, Batch batch) {
  __shared__ Outcome from_leader;
  const int64_t i = team::row();
  const int size = batch.vocabulary;
  const Row<const T> row = {logits + i * size, size};
  team::Mailbox mailbox;
  const Words words = batch.words(i);
  const Settings settings =
      Settings::of(batch.temperature[i], batch.top_k[i], batch.top_p[i], batch.min_p[i], size);

  const float own_max = survey(row, settings, mailbox, NoTally());
  const float2 uniform = batch.uniforms(words, settings);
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

// The same draw where no row has a filter. With so much less code, it starts sooner.
template <class T>
__global__ void __launch_bounds__(kThreads, 4) draw_unfiltered(const T* logits, Batch batch) {
  team::Mailbox mailbox;
  const int64_t i = team::row();
  const Row<const T> row = {logits + i * batch.vocabulary, batch.vocabulary};
  const Words words = batch.words(i);
  const Settings settings = Settings::of(batch.temperature[i], 0, 1, 0, row.size);
  mailbox.await_team();
  for_own_segments(row.size, [&](int first) {
    const Values<kPerLane> x = row.template load<kPerLane>(first);
    send_mass(x, largest_of(x), first / kSegment, settings.scale, mailbox);
  });
  if (team::rank() != team::kLeader) return;

  const float2 uniform = batch.uniforms(words, settings);
  mailbox.receive(2 * segments_in(row.size) * sizeof(float));
  float best = -INFINITY;
  for (int j = threadIdx.x; j < segments_in(row.size); j += kThreads) {
    best = fmaxf(best, segment_best(j));
  }
  Weigh weigh = Weigh::unfiltered(value_of(block_max(key_of(best))), settings.scale);
  if (settings.is_greedy) weigh.min_logit = fmaxf(weigh.best, -FLT_MAX);
  const auto mass_of = [&](int j) { return segment_sum(j) * weigh(segment_best(j)); };
  const Pick segment = pick_segment(row.size, mass_of, uniform.x);
  const int token = pick_token(WeighedRow<T>{row, weigh}, segment.index, Fraction{uniform.y});
  if (threadIdx.x == 0) batch.tokens[i] = token;
}

ffi::Error bind_draws(Batch& batch, ffi::AnyBuffer logits, ffi::AnyBuffer chance, Ints tokens) {
  RETURN_IF_FAILED(expect_logits(logits));
  RETURN_IF_FAILED(expect_shape("uniforms", chance, {logits.dimensions()[0], 2}));
  RETURN_IF_FAILED(expect_shape("tokens", tokens, {logits.dimensions()[0]}));
  batch.chance = static_cast<const uint32_t*>(chance.untyped_data());
  batch.has_keys = chance.element_type() == ffi::U32;
  batch.tokens = tokens.typed_data();
  return expect(batch.has_keys || chance.element_type() == ffi::F32, "uniforms",
                "be float32, or keys in uint32");
}

// Completes `batch`, whose results have been checked against `logits`, and launches on it.
ffi::Error run(cudaStream_t stream, Batch batch, ffi::AnyBuffer logits, Floats temperature,
               Ints top_k, Floats top_p, Floats min_p) {
  const int64_t rows = logits.dimensions()[0];
  batch.vocabulary = logits.dimensions()[1];
  RETURN_IF_FAILED(batch.temperature.bind("temperature", temperature, rows));
  RETURN_IF_FAILED(batch.top_k.bind("top_k", top_k, rows));
  RETURN_IF_FAILED(batch.top_p.bind("top_p", top_p, rows));
  RETURN_IF_FAILED(batch.min_p.bind("min_p", min_p, rows));
  return with_logits(logits, [&](auto data) {
    const auto kernel = filter_and_draw<ElementOf<decltype(data)>>;
    return launch(kernel, teams_for_survey(rows, batch.vocabulary), kThreads, stream, data, batch);
  });
}

ffi::Error sample(cudaStream_t stream, ffi::AnyBuffer logits, ffi::AnyBuffer chance,
                  Floats temperature, Ints top_k, Floats top_p, Floats min_p,
                  ffi::Result<Ints> tokens) {
  Batch batch = {};
  RETURN_IF_FAILED(bind_draws(batch, logits, chance, *tokens));
  return run(stream, batch, logits, temperature, top_k, top_p, min_p);
}

ffi::Error sample_unfiltered(cudaStream_t stream, ffi::AnyBuffer logits, ffi::AnyBuffer chance,
                             Floats temperature, ffi::Result<Ints> tokens) {
  Batch batch = {};
  RETURN_IF_FAILED(bind_draws(batch, logits, chance, *tokens));
  const int64_t rows = logits.dimensions()[0];
  batch.vocabulary = logits.dimensions()[1];
  RETURN_IF_FAILED(batch.temperature.bind("temperature", temperature, rows));
  return with_logits(logits, [&](auto data) {
    const auto kernel = draw_unfiltered<ElementOf<decltype(data)>>;
    return launch_teams(kernel, rows, batch.vocabulary, 1, stream, data, batch);
  });
}

ffi::Error sampling_probs(cudaStream_t stream, ffi::AnyBuffer logits, Floats temperature,
                          Ints top_k, Floats top_p, Floats min_p, ffi::Result<Floats> probs) {
  RETURN_IF_FAILED(expect_logits(logits));
  RETURN_IF_FAILED(expect_shape("probs", *probs, {logits.dimensions()[0], logits.dimensions()[1]}));
  Batch batch = {};
  batch.probs = probs->typed_data();
  return run(stream, batch, logits, temperature, top_k, top_p, min_p);
}

}  // namespace

// clang-format off
DEFINE_HANDLER(pallas_ops_sample, sample,
               .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
               .Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>()
               .Ret<Ints>());

DEFINE_HANDLER(pallas_ops_sample_unfiltered, sample_unfiltered,
               .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Floats>()
               .Ret<Ints>());

DEFINE_HANDLER(pallas_ops_sampling_probs, sampling_probs,
               .Arg<ffi::AnyBuffer>()
               .Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>()
               .Ret<Floats>());
