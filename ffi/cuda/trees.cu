// Verifying a tree of draft tokens. Lane `i` of a warp has nodes `i` and `32 + i`.

#include "verify.cuh"

namespace {

using Nodes = uint64_t;  // A bit for each.

constexpr int kMostNodes = 64;

// A whole warp finds the nodes for which `holds(node, which of the lane's two it is)`.
template <class Holds>
__device__ Nodes nodes_where(Holds holds) {
  const Nodes low = __ballot_sync(kAllLanes, holds(lane_index(), 0));
  return low | Nodes{__ballot_sync(kAllLanes, holds(kWarpSize + lane_index(), 1))} << kWarpSize;
}

__device__ inline int first_of(Nodes nodes) { return __ffsll(nodes) - 1; }
__device__ inline int last_of(Nodes nodes) { return kMostNodes - 1 - __clzll(nodes); }

// One row's tree. A node whose parent does not come before it has none, so no path reaches it.
struct Tree {
  const Chains& all;
  int64_t start;
  int parents[2], tokens[2];

  __device__ Tree(const Chains& chains, const int* given_parents, int64_t row)
      : all(chains), start(row * chains.length) {
    for (int i = 0; i < 2; ++i) {
      const int node = i * kWarpSize + lane_index();
      const int parent = node < all.length ? given_parents[start + node] : -1;
      parents[i] = parent >= 0 && parent < node ? parent : -1;
      tokens[i] = node < all.length ? all.candidates[start + node] : -1;
    }
  }

  __device__ Nodes children_of(int node) const {
    return nodes_where([&](int, int i) { return parents[i] == node; });
  }

  // The nodes from the root down through each first child that is among `passing`.
  __device__ Nodes path_through(Nodes passing) const {
    Nodes path = 1;
    while (const Nodes next = children_of(last_of(path)) & passing) path |= next & -next;
    return path;
  }

  // A whole warp writes the verdict, all but its final token.
  __device__ void write(int64_t row, Nodes path) const {
    const int accepted = __popcll(path) - 1;
    for (int i = 0; i < 2; ++i) {
      const int node = i * kWarpSize + lane_index();
      if (path >> node & 1) {
        const int depth = __popcll(path & ((Nodes{1} << node) - 1));
        all.accept_index[start + depth] = all.flat_index[start + node];
        if (depth > 0) all.tokens[start + depth - 1] = tokens[i];
      }
      if (node > accepted && node < all.length) {
        all.tokens[start + node] = all.accept_index[start + node] = all.fill;
      }
    }
    if (lane_index() == 0) all.num_accepted[row] = accepted;
  }

  __device__ void write_final(Nodes path, int token) const {
    all.tokens[start + __popcll(path) - 1] = token;
  }
};

__global__ void verify_tree_greedy(Chains chains, const int* parents, const int* target_tokens,
                                   int64_t rows) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + warp_index();
  if (row >= rows) return;
  const Tree tree(chains, parents, row);
  const int* target = target_tokens + tree.start;
  const Nodes path = tree.path_through(
      nodes_where([&](int, int i) { return tree.tokens[i] == target[max(tree.parents[i], 0)]; }));
  tree.write(row, path);
  if (lane_index() == 0) tree.write_final(path, target[last_of(path)]);
}

struct Distributions {
  const float* target_probs;
  const float* uniform;
  const float* uniform_final;
  int vocabulary;
  float threshold_single;
  float threshold_acc;
};

// What the final token is drawn from: the target's row, less the tokens of the `rejected` nodes.
struct Residual {
  const float* target;
  int size;
  const int* candidates;
  Nodes rejected;

  template <int kCount>
  __device__ Values<kCount> load(int first) const {
    Values<kCount> x = Row<const float>{target, size}.load<kCount>(first);
    for (Nodes left = rejected; left; left &= left - 1) {
      const int offset = candidates[first_of(left)] - first;
      if (offset < 0 || offset >= kSegment) continue;
#pragma unroll
      for (int i = 0; i < kCount; ++i) x.at[i] = offset_of(i) == offset ? 0 : x.at[i];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) x.at[i] = fmaxf(x.at[i], 0);
    return x;
  }
};

__global__ void __launch_bounds__(kThreads, 2)
    verify_tree_sampling(Chains chains, const int* parents, Distributions given) {
  team::Mailbox mailbox;
  const int64_t row = team::row();
  const int size = given.vocabulary;
  const Tree tree(chains, parents, row);  // Every warp walks it, which is quicker than being told.
  const auto target = [&](int node) { return given.target_probs + (tree.start + node) * size; };
  const auto is_draft = [&](int, int i) {
    return tree.parents[i] >= 0 && tree.tokens[i] >= 0 && tree.tokens[i] < size;
  };

  float own[2], of_elders[2] = {};
  for (int i = 0; i < 2; ++i) {
    own[i] = is_draft(0, i) ? fmaxf(target(tree.parents[i])[tree.tokens[i]], 0) : 0;
  }
  for (int other = 1; other < chains.length; ++other) {
    const bool is_high = other >= kWarpSize;
    const int parent = __shfl_sync(kAllLanes, is_high ? tree.parents[1] : tree.parents[0], other);
    const float p = __shfl_sync(kAllLanes, is_high ? own[1] : own[0], other);
    for (int i = 0; i < 2; ++i) {
      if (parent == tree.parents[i] && other < i * kWarpSize + lane_index()) of_elders[i] += p;
    }
  }
  const Nodes path = tree.path_through(nodes_where([&](int, int i) {
    const float uniform = given.uniform[tree.start + max(tree.parents[i], 0)];
    const bool is_lucky = uniform < (own[i] + of_elders[i]) / given.threshold_acc;
    return own[i] > 0 && (is_lucky || own[i] >= given.threshold_single);
  }));
  if (team::warp() == team::warps() - 1) tree.write(row, path);

  const Residual whole = {target(last_of(path)), size, chains.candidates + tree.start, 0};
  Residual residual = whole;
  residual.rejected = tree.children_of(last_of(path)) & nodes_where(is_draft);
  const int token = draw_final(residual, whole, given.uniform_final[row], mailbox);
  if (token >= 0 && threadIdx.x == 0) tree.write_final(path, token);
}

ffi::Error expect_tree(Ints candidates, Ints parents) {
  const int64_t rows = candidates.dimensions()[0], length = candidates.dimensions()[1];
  RETURN_IF_FAILED(expect(length <= kMostNodes, "a tree", "have at most 64 nodes"));
  return expect_shape("parents", parents, {rows, length});
}

ffi::Error greedy(cudaStream_t stream, Ints candidates, Ints flat_index, Ints parents,
                  Ints target_tokens, ffi::Result<Ints> tokens, ffi::Result<Ints> accept_index,
                  ffi::Result<Ints> num_accepted, int fill) {
  const auto chains =
      chains_of(candidates, flat_index, *tokens, *accept_index, *num_accepted, fill);
  if (chains.has_error()) return chains.error();
  const int64_t rows = candidates.dimensions()[0];
  RETURN_IF_FAILED(expect_tree(candidates, parents));
  RETURN_IF_FAILED(expect_shape("target_tokens", target_tokens, {rows, chains->length}));
  return launch(verify_tree_greedy, dim3((rows + kWarps - 1) / kWarps), kThreads, stream, *chains,
                parents.typed_data(), target_tokens.typed_data(), rows);
}

ffi::Error sampling(cudaStream_t stream, Ints candidates, Ints flat_index, Ints parents,
                    Floats target_probs, Floats uniform, Floats uniform_final,
                    ffi::Result<Ints> tokens, ffi::Result<Ints> accept_index,
                    ffi::Result<Ints> num_accepted, int fill, float threshold_single,
                    float threshold_acc) {
  const auto chains =
      chains_of(candidates, flat_index, *tokens, *accept_index, *num_accepted, fill);
  if (chains.has_error()) return chains.error();
  const int64_t rows = candidates.dimensions()[0];
  RETURN_IF_FAILED(expect_tree(candidates, parents));
  RETURN_IF_FAILED(expect_target(candidates, target_probs, uniform_final));
  RETURN_IF_FAILED(expect_shape("uniform", uniform, {rows, chains->length}));
  const int size = target_probs.dimensions().back();
  const Distributions given = {target_probs.typed_data(),  uniform.typed_data(),
                               uniform_final.typed_data(), size,
                               threshold_single,           std::max(threshold_acc, 1e-9f)};
  return launch_teams(verify_tree_sampling, rows, size, 1, stream, *chains, parents.typed_data(),
                      given);
}

}  // namespace

// clang-format off
DEFINE_HANDLER(pallas_ops_verify_tree_greedy, greedy,
               .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
               .Ret<Ints>().Ret<Ints>().Ret<Ints>()
               .Attr<int>("fill"));

DEFINE_HANDLER(pallas_ops_verify_tree_sampling, sampling,
               .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
               .Ret<Ints>().Ret<Ints>().Ret<Ints>()
               .Attr<int>("fill").Attr<float>("threshold_single").Attr<float>("threshold_acc"));
