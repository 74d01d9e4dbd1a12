// From GPTQ's and AWQ's packed weights to Marlin's layout.
//
// A block copies the words of some tiles, each 16 by 64, to shared memory and repacks them from
// there. In a tile, lane `4g + q` has the codes in rows `2q + {0, 8, 1, 9}` and in columns
// `g + {0, 8, .., 56}`, as consecutive words.

#include <optional>

#include "block.cuh"
#include "handler.cuh"

namespace {

constexpr int kTileRows = 16, kTileColumns = 64;
constexpr int kLaneRows = 4, kLaneColumns = 8;

// A lane's codes in one tile, each still in the word that it came in.
struct Gathered {
  uint32_t words[kLaneRows][kLaneColumns];
  int shifts[kLaneRows];
};

struct Lane {
  unsigned index;

  __device__ unsigned row(int i) const { return index % 4 * 2 + i % 2 * 8 + i / 2; }
  __device__ unsigned column() const { return index / 4; }
};

// A format says which `kLines` lines of words hold a row of tiles, and where in them a code is. Its
// `kPadding` after each line in shared memory keeps the lanes in different banks.

// A word holds consecutive rows of one column.
template <int kBitsOfCode>
struct Gptq {
  static constexpr int kBits = kBitsOfCode, kPerWord = 32 / kBits;
  static constexpr int kLines = kTileRows / kPerWord, kWordsPerTile = kTileColumns;
  static constexpr int kTiles = 128 / kBits, kPadding = 8;
  static constexpr bool kGoesDown = false;

  __device__ int64_t line(int64_t band, int i) const { return band * kLines + i; }

  __device__ Gathered gather(const uint32_t* tile, int stride, int64_t, Lane lane) const {
    Gathered codes;
    for (int i = 0; i < kLaneRows; ++i) {
      const uint32_t* first = tile + lane.row(i % 2) / kPerWord * stride + lane.column();
      for (int j = 0; j < kLaneColumns; ++j) codes.words[i][j] = first[8 * j];
      codes.shifts[i] = lane.row(i) % kPerWord * kBits;
    }
    return codes;
  }
};

// With act-order each row has a line of its own, of which it needs a fraction. Blocks go down a
// strip of columns, so that the other rows find the rest in L2.
template <int kBitsOfCode>
struct PermutedGptq {
  static constexpr int kBits = kBitsOfCode, kPerWord = 32 / kBits;
  static constexpr int kLines = kTileRows, kWordsPerTile = kTileColumns;
  static constexpr int kTiles = 8, kPadding = 4;
  static constexpr bool kGoesDown = true;

  const int* perm;
  int rows;

  __device__ unsigned row(int64_t band, int i) const {
    return min(max(perm[band * kTileRows + i], 0), rows - 1);
  }

  __device__ int64_t line(int64_t band, int i) const {
    const int matrix = static_cast<int>(band) / (rows / kTileRows);
    return (int64_t{matrix} * rows + row(band, i)) / kPerWord;
  }

  __device__ Gathered gather(const uint32_t* tile, int stride, int64_t band, Lane lane) const {
    Gathered codes;
    for (int i = 0; i < kLaneRows; ++i) {
      const uint32_t* first = tile + lane.row(i) * stride + lane.column();
      for (int j = 0; j < kLaneColumns; ++j) codes.words[i][j] = first[8 * j];
      codes.shifts[i] = row(band, lane.row(i)) % kPerWord * kBits;
    }
    return codes;
  }
};

// A word holds eight columns of one row: the even ones, and then the odd ones.
struct Awq {
  static constexpr int kBits = 4;
  static constexpr int kLines = kTileRows, kWordsPerTile = kLaneColumns;
  static constexpr int kTiles = 32, kPadding = 4;
  static constexpr bool kGoesDown = false;

  __device__ int64_t line(int64_t band, int i) const { return band * kLines + i; }

  __device__ Gathered gather(const uint32_t* tile, int stride, int64_t, Lane lane) const {
    Gathered codes;
    for (int i = 0; i < kLaneRows; ++i) {
      for (int j = 0; j < kLaneColumns; ++j) codes.words[i][j] = tile[lane.row(i) * stride + j];
      codes.shifts[i] = (lane.column() % 2 * 4 + lane.column() / 2) * kBits;
    }
    return codes;
  }
};

template <int kBits>
__device__ uint32_t marlin_word(const Gathered& codes, int index) {
  uint32_t word = 0;
#pragma unroll
  for (int field = 0; field < 32 / kBits; ++field) {
    const int i = kBits == 4 ? field % 2 + field / 4 * 2 : field;
    const int j = kBits == 4 ? 2 * index + field / 2 % 2 : index;
    const uint32_t source = codes.words[i][j], mask = ((1u << kBits) - 1) << field * kBits;
    word |= __funnelshift_r(source, source, codes.shifts[i] - field * kBits) & mask;
  }
  return word;
}

__device__ void start_copy(const uint4* from, void* shared) {
  const uint32_t to = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
}

// A band is a row of tiles, and the matrices' bands follow each other.
template <class Format>
__global__ void __launch_bounds__(kThreads)
    marlin_repack(Format format, const uint4* in, uint4* out, unsigned bands,
                  unsigned tiles_across) {
  constexpr int kQuadsPerTile = Format::kWordsPerTile / 4, kQuads = Format::kTiles * kQuadsPerTile;
  constexpr int kStride = 4 * kQuads + Format::kPadding;
  __shared__ alignas(16) uint32_t lines[Format::kLines * kStride];

  const unsigned strips = (tiles_across + Format::kTiles - 1) / Format::kTiles;
  const int64_t band = Format::kGoesDown ? blockIdx.x % bands : blockIdx.x / strips;
  const int first = (Format::kGoesDown ? blockIdx.x / bands : blockIdx.x % strips) * Format::kTiles;
  const int tiles = min(static_cast<int>(tiles_across) - first, Format::kTiles);

#pragma unroll
  for (int start = 0; start < Format::kLines * kQuads; start += kThreads) {
    const unsigned line = (start + threadIdx.x) / kQuads, quad = (start + threadIdx.x) % kQuads;
    const uint4* from =
        in + (format.line(band, line) * tiles_across + first) * kQuadsPerTile + quad;
    if (quad < tiles * kQuadsPerTile) start_copy(from, &lines[line * kStride + 4 * quad]);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();

  // A thread writes four words at a time, which with 8 bits is half of a lane's columns.
  constexpr unsigned kHalves = Format::kBits / 4, kQuadsOut = kWarpSize * kHalves;
  const Lane lane = {threadIdx.x % kQuadsOut / kHalves};
  const uint32_t* own = lines + threadIdx.x % kHalves * (kTileColumns / 2);
  for (int tile = threadIdx.x / kQuadsOut; tile < tiles; tile += kThreads / kQuadsOut) {
    const Gathered codes = format.gather(own + tile * Format::kWordsPerTile, kStride, band, lane);
    const auto word = [&](int index) { return marlin_word<Format::kBits>(codes, index); };
    const int64_t to = (band * tiles_across + first + tile) * kQuadsOut + threadIdx.x % kQuadsOut;
    out[to] = {word(0), word(1), word(2), word(3)};
  }
}

template <class Format>
ffi::Error run(cudaStream_t stream, Format format, Ints qweight, Ints out) {
  const auto shape = qweight.dimensions();
  constexpr int kLinesPerTile = kWarpSize * Format::kBits / Format::kWordsPerTile;
  const int64_t down = shape[1] / kLinesPerTile, across = shape[2] / Format::kWordsPerTile;
  const bool is_tiled = shape[1] % kLinesPerTile == 0 && shape[2] % Format::kWordsPerTile == 0;
  RETURN_IF_FAILED(expect(is_tiled, "qweight", "be whole tiles of 16 by 64"));
  RETURN_IF_FAILED(
      expect_shape("the result", out, {shape[0], down, across * kWarpSize * Format::kBits}));
  const int64_t bands = shape[0] * down, blocks = bands * ((across - 1) / Format::kTiles + 1);
  RETURN_IF_FAILED(expect(blocks <= INT32_MAX, "qweight", "have fewer than 2**31 tiles"));
  return launch(marlin_repack<Format>, dim3(blocks), kThreads, stream, format,
                static_cast<const uint4*>(qweight.untyped_data()),
                static_cast<uint4*>(out.untyped_data()), bands, across);
}

template <int kBits>
ffi::Error gptq_of(cudaStream_t stream, Ints qweight, std::optional<Ints> perm, Ints out) {
  if (!perm) return run(stream, Gptq<kBits>{}, qweight, out);
  const int64_t rows = qweight.dimensions()[1] * (32 / kBits);
  RETURN_IF_FAILED(expect_rank("perm", *perm, 2));
  RETURN_IF_FAILED(expect_shape("perm", *perm, {qweight.dimensions()[0], rows}));
  return run(stream, PermutedGptq<kBits>{perm->typed_data(), static_cast<int>(rows)}, qweight, out);
}

ffi::Error gptq(cudaStream_t stream, Ints qweight, std::optional<Ints> perm, ffi::Result<Ints> out,
                int bits) {
  RETURN_IF_FAILED(expect_rank("qweight", qweight, 3));
  RETURN_IF_FAILED(expect(bits == 4 || bits == 8, "bits", "be 4 or 8"));
  return (bits == 4 ? gptq_of<4> : gptq_of<8>)(stream, qweight, perm, *out);
}

ffi::Error awq(cudaStream_t stream, Ints qweight, ffi::Result<Ints> out) {
  RETURN_IF_FAILED(expect_rank("qweight", qweight, 3));
  return run(stream, Awq{}, qweight, *out);
}

}  // namespace

// clang-format off
DEFINE_HANDLER(pallas_ops_gptq_marlin_repack, gptq,
               .Arg<Ints>().OptionalArg<Ints>().Ret<Ints>().Attr<int>("bits"));

DEFINE_HANDLER(pallas_ops_awq_marlin_repack, awq, .Arg<Ints>().Ret<Ints>());
