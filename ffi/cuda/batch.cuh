// What the handlers on a batch of rows share: their operands, and their teams.
#pragma once

#include <type_traits>

#include "handler.cuh"
#include "row.cuh"

// One value for each row, or one for all.
template <class T>
struct PerRow {
  const T* data;
  bool is_shared;

  __device__ T operator[](int64_t row) const { return data[is_shared ? 0 : row]; }

  template <class Buffer>
  ffi::Error bind(const char* name, Buffer buffer, int64_t rows) {
    *this = {buffer.typed_data(), buffer.dimensions().size() == 0};
    return is_shared ? ffi::Error::Success() : expect_shape(name, buffer, {rows});
  }
};

inline ffi::Error expect_logits(ffi::AnyBuffer logits) {
  RETURN_IF_FAILED(expect_rank("logits", logits, 2));
  return expect(logits.dimensions()[1] <= kMaxVocabulary, "the vocabulary", "be at most 2**20");
}

template <class Pointer>
using ElementOf = std::remove_const_t<std::remove_pointer_t<Pointer>>;

// Calls `run` with a pointer to the logits, in their own type.
template <class Run>
ffi::Error with_logits(ffi::AnyBuffer logits, Run run) {
  switch (logits.element_type()) {
    case ffi::F32:
      return run(static_cast<const float*>(logits.untyped_data()));
    case ffi::BF16:
      return run(static_cast<const Bfloat16*>(logits.untyped_data()));
    case ffi::F16:
      return run(static_cast<const Float16*>(logits.untyped_data()));
    default:
      return expect(false, "logits", "be float32, bfloat16 or float16");
  }
}

// The grid of a kernel that surveys each row. At 64 rows, all its blocks fit on the GPU.
inline dim3 teams_for_survey(int64_t rows, int size) {
  return dim3(rows, team_for(size, std::min(rows <= 32 ? 8 : 4, team::kPortableSize)));
}

// Gives each row a team that reads `arrays` rows of `size` tokens. One or two blocks to an SM keep
// the memory busy, and more only add to the waiting.
template <class Kernel, class... Arguments>
ffi::Error launch_teams(Kernel kernel, int64_t rows, int size, int arrays, cudaStream_t stream,
                        Arguments... arguments) {
  int blocks = team_for(size, 256 / arrays / rows);
  if (blocks > team::kPortableSize) {
    int largest = 1;
    if (team::kPortableSize > 1) RETURN_IF_FAILED(find_largest_cluster(kernel, kThreads, largest));
    blocks = team_for(size, std::min(blocks, largest));
  }
  return launch(kernel, dim3(rows, blocks), kThreads, stream, arguments...);
}
