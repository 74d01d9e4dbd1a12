// The host side of a handler: its checks of shapes, and the launch.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;

#define RETURN_IF_FAILED(expression) \
  if (ffi::Error error = (expression); error.failure()) return error

// Exports `function` as `symbol`, fit for CUDA graphs. `operands` continues an `ffi::Binding`.
#define DEFINE_HANDLER(symbol, function, operands)                                          \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                            \
      symbol, function, ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>() operands, \
      {ffi::Traits::kCmdBufferCompatible})

inline ffi::Error expect(bool holds, const char* name, const char* needs) {
  if (holds) return ffi::Error::Success();
  return ffi::Error::InvalidArgument(std::string("pallas_ops: ") + name + " must " + needs);
}

template <class Buffer>
ffi::Error expect_shape(const char* name, const Buffer& buffer,
                        std::initializer_list<int64_t> shape) {
  const auto found = buffer.dimensions();
  return expect(std::equal(found.begin(), found.end(), shape.begin(), shape.end()), name,
                "have the shape that the other operands imply");
}

// Checks that every axis is one that a grid and an `int` can cover.
template <class Buffer>
ffi::Error expect_rank(const char* name, const Buffer& buffer, size_t rank) {
  const auto found = buffer.dimensions();
  RETURN_IF_FAILED(expect(found.size() == rank, name, "have the number of axes of its handler"));
  const auto fits = [](int64_t size) { return size > 0 && size <= INT32_MAX; };
  return expect(std::all_of(found.begin(), found.end(), fits), name, "have axes of 1 to 2**31 - 1");
}

inline ffi::Error from_cuda(cudaError_t status) {
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("pallas_ops: ") + cudaGetErrorString(status));
}

// How many blocks a cluster of `kernel` may have on this GPU, past the 8 that all of them allow.
template <class Kernel>
ffi::Error find_largest_cluster(Kernel kernel, int threads, int& blocks) {
  const auto allowed = cudaFuncAttributeNonPortableClusterSizeAllowed;
  RETURN_IF_FAILED(from_cuda(cudaFuncSetAttribute(kernel, allowed, true)));
  const cudaLaunchConfig_t config = {dim3(1), dim3(threads)};
  return from_cuda(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config));
}

// The blocks along the grid's y axis form a cluster.
template <class... Parameters, class... Arguments>
ffi::Error launch(void (*kernel)(Parameters...), dim3 grid, int threads, cudaStream_t stream,
                  Arguments... arguments) {
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {1, grid.y, 1};
  const cudaLaunchConfig_t config = {grid, dim3(threads), 0, stream, &cluster, grid.y > 1};
  return from_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}
