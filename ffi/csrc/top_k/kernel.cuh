// The top-k kernels. One block, or one cluster, selects from one row and reads it once: it holds
// the row in registers if they have room, and filters it otherwise.
// docs/native-top-k.md explains the design.
#pragma once

#include "top_k/cluster.cuh"
#include "top_k/filter.cuh"
#include "top_k/keys.cuh"
#include "top_k/resident.cuh"
#include "top_k/sort.cuh"

namespace jax_dsa {

struct Problem {
  const void* scores;
  const int32_t *starts, *ends;  // Null when absent, like `offsets` and `values`.
  const void* offsets;
  void *values, *indices;
  int64_t rows;
  int32_t columns;
  uint32_t k;
  bool by_score, has_wide_indices;
  const int32_t* labels;  // If not null, the index to report for each score, or -1.
};

struct Schedule {
  uint32_t cluster_size;  // The grid is rows x cluster_size x parts.
  uint32_t parts;         // Each part of a window gets a row of results.
  bool is_guarded;        // The array's first or last 16-byte vector is not whole.
};

// Keeps the compiler from starting any work on `x` before the loads above it are under way.
inline __device__ uint32_t after_loads(uint32_t x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Leaves candidates that include the window's top k in the cluster's first block. Returns the
// number of their groups, which is 0 in the other blocks.
template <typename Score, typename Block>
__device__ uint32_t find_candidates(Block& block, const Window<Score>& window, uint32_t k,
                                    const Schedule& schedule, uint32_t blocks, Cut& cut) {
  using Filter = Filter<Score, Block>;
  // A cut that lets too few pass is tried again lower. The third attempt lets everything pass.
  for (float caution = 1;; caution = caution == 1 ? 4 : 16 * Block::kThreads) {
    Sample<Score, Block> sample(block, window);
    uint32_t from = 0, to = after_loads(window.end);
    if (blocks > 1) {
      const uint32_t share =
          ((to - 1) / Filter::kPerWarp / after_loads(blocks) + 1) * Filter::kPerWarp;
      from = blockIdx.y * share;
      to = min(from + share, to);
    }
    Filter filter(block, window, from, to, schedule.is_guarded);
    filter.prefetch(1);
    cut = sample.cut(after_loads(k), caution);
    const uint32_t count = filter.run(after_loads(k), cut);
#ifdef JAX_DSA_CLUSTERS
    if (blocks > 1) {
      Cluster<Block> cluster(block, blocks, count);
      const bool is_enough = cluster.total() >= k;
      const uint32_t groups =
          is_enough && blockIdx.y == 0 ? cluster.gather(after_loads(k), cut) : 0;
      cluster.arrive();
      if (is_enough) return groups;
      cluster.wait();
      continue;
    }
#endif
    const uint32_t groups = block.close_list(count);
    if (count >= k) return groups;
  }
}

// Results go to `count` slots from `first`. The block has winners for the first `used` of them.
struct Slots {
  int64_t first;
  uint32_t used, count;
};

template <typename Index, typename Block>
__device__ void write_indices(Block& block, const Problem& problem, Slots slots,
                              uint32_t column_of_origin) {
  const Index offset = problem.offsets ? static_cast<const Index*>(problem.offsets)[blockIdx.x] : 0;
  Index* indices = static_cast<Index*>(problem.indices) + slots.first;
#pragma unroll 1
  for (uint32_t i = block.thread; i < slots.count; i += Block::kThreads) {
    int32_t column =
        i < slots.used ? int32_t(column_of_origin + block.shared.winners[i].position) : -1;
    if (problem.labels) column = problem.labels[int64_t{blockIdx.x} * problem.columns + column];
    indices[i] = column < 0 ? ~Index{0} : column + offset;
  }
}

template <typename Score, typename Block>
__device__ void write_values(Block& block, const Problem& problem, Slots slots,
                             const Window<Score>& window) {
  auto* values = static_cast<typename Score::Bits*>(problem.values) + slots.first;
#pragma unroll 1
  for (uint32_t i = block.thread; i < slots.count; i += Block::kThreads) {
    const Candidate winner = i < slots.used ? block.shared.winners[i] : Candidate{kLowestKey};
    values[i] =
        Score::is_shared(winner.key) ? window.bits_at(winner.position) : Score::bits(winner.key);
  }
}

// The launch may overlap the kernel before, whose results are safe to read from here on.
inline __device__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Span {
  uint32_t start, length;
};

inline __device__ Span clipped_window(const Problem& problem) {
  const int32_t given_start = problem.starts ? problem.starts[blockIdx.x] : 0;
  const int32_t given_end = problem.ends ? problem.ends[blockIdx.x] : problem.columns;
  const int32_t end = max(min(given_end, problem.columns), 0);
  const uint32_t start = max(min(given_start, end), 0);
  return {start, end - start};
}

template <typename Score>
__device__ Window<Score> open_window(const Problem& problem, Span span) {
  const auto* scores = static_cast<const typename Score::Bits*>(problem.scores);
  return {scores + uint64_t{blockIdx.x} * uint32_t(problem.columns) + span.start, span.length};
}

template <typename Score, typename Block>
__device__ void write_results(Block& block, const Problem& problem, Slots slots, Span span,
                              const Window<Score>& window) {
  if (problem.has_wide_indices) {
    write_indices<uint64_t>(block, problem, slots, span.start - window.begin);
  } else {
    write_indices<uint32_t>(block, problem, slots, span.start - window.begin);
  }
  if (problem.values) write_values(block, problem, slots, window);
}

template <typename Shared>
__device__ Shared& shared_memory() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// A kernel's `Amend` may change a row's results once they are written. The whole block first asks
// whether it needs to, and says whether -inf may be among the winners.
struct NoAmend {
  // Whether the kernel before lets this one start once all inputs but the scores are ready.
  static constexpr bool kStartsEarly = false;
  __device__ bool is_needed(bool /*may_have_lowest*/) const { return false; }
  __device__ void operator()() const {}
};

// Returns the row's window once its scores are safe to read.
template <typename Amend>
__device__ Span wait_for_window(const Problem& problem) {
  if (!Amend::kStartsEarly) wait_for_inputs();
  Span span = clipped_window(problem);
  if (Amend::kStartsEarly) {
    span = {after_loads(span.start), after_loads(span.length)};
    wait_for_inputs();
  }
  return span;
}

template <typename Score, uint32_t kThreads, typename Amend>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    filtering_kernel(const Problem problem, const Schedule schedule,
                     const __grid_constant__ Amend amend) {
  using Block = Block<kThreads>;
  Block block(shared_memory<typename Block::Shared>());
  const uint32_t k = problem.k;

  // Window
  Span span = wait_for_window<Amend>(problem);
  if (__builtin_expect(schedule.parts > 1, false)) {
    // No share is below k, so that unused slots come only after all the real ones.
    const uint32_t share = max(k, span.length / schedule.parts + 1);
    const uint32_t skipped = min(blockIdx.z * share, span.length);
    span = {span.start + skipped, min(share, span.length - skipped)};
  }
  const Window<Score> window = open_window<Score>(problem, span);
  const uint32_t blocks = span.length > Filter<Score, Block>::kPerChunk ? schedule.cluster_size : 1;
  if (blockIdx.y >= blocks) return;

  // Winners
  bool may_have_lowest = true;
  if (__builtin_expect(span.length > k, true)) {
    Cut cut;
    const uint32_t groups = find_candidates(block, window, k, schedule, blocks, cut);
    if (groups) {
      Selection<Block> selection(block, groups);
      const LastWinner last = selection.last_winner(k, cut);
      may_have_lowest = last.key <= kLowestKey;
      selection.collect(last);
    }
  } else {
    const bool needs_keys = problem.values || problem.by_score;
#pragma unroll 1
    for (uint32_t i = block.thread; i < span.length; i += kThreads) {
      const uint32_t position = window.begin + i;
      block.shared.winners[i] = {needs_keys ? window.key_at(position) : kNoKey, position};
    }
  }

  // Output
  if (blockIdx.y == 0) {
    if (problem.by_score && span.length > 1) sort_winners(block, min(span.length, k));
    const int64_t result_row = blockIdx.x * schedule.parts + blockIdx.z;
    write_results(block, problem, {result_row * k, span.length, k}, span, window);
    if (amend.is_needed(may_have_lowest)) __syncthreads(), amend();
  }
#ifdef JAX_DSA_CLUSTERS
  if (blocks > 1) Cluster<Block>::wait();
#endif
}

template <typename Block, template <typename> class Team>
struct ResidentShared {
  typename Block::Shared block;
  typename Team<Block>::Shared team;
};

template <typename Score, uint32_t kThreads, template <typename> class Team, typename Amend>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    resident_kernel(const Problem problem, const Schedule schedule,
                    const __grid_constant__ Amend amend) {
  using Block = Block<kThreads, false>;
  using Row = ResidentRow<Score, Block, Team<Block>>;
  auto& shared = shared_memory<ResidentShared<Block, Team>>();
  Block block(shared.block);
  Team<Block> team(block, shared.team);
  Candidate* const winners = block.shared.winners;
  const uint32_t k = problem.k;

  // Window
  const Span span = wait_for_window<Amend>(problem);
  const Window<Score> window = open_window<Score>(problem, span);

  // Winners
  Share share = {0, span.length};
  bool may_have_lowest = true;
  if (__builtin_expect(span.length > k, true)) {
    Row row(block, team, window, schedule.is_guarded);
    team.enlist((window.end - 1) / Row::kLength + 1);
    if (team.member >= team.size) return;
    share = row.select(k);
    may_have_lowest = row.may_have_lowest;
  } else {
    team.enlist(1);
    if (team.member) return;
#pragma unroll 1
    for (uint32_t i = block.thread; i < share.count; i += kThreads) {
      winners[i].position = window.begin + i;
    }
  }

  // Output
  if (problem.by_score || problem.values) {
#pragma unroll 4
    for (uint32_t i = block.thread; i < share.count; i += kThreads) {
      winners[i].key = window.key_at(winners[i].position);
    }
  }
  if (problem.by_score) {
    if (team.size > 1) {
      team.hand_winners_to_first(share.first, share.count, k);
      if (team.member) return;
      share.count = k;
    }
    if (share.count > 1) sort_winners(block, share.count);
  }
  const Slots slots = {int64_t{blockIdx.x} * k + share.first, share.count,
                       span.length > k ? share.count : k};
  write_results(block, problem, slots, span, window);
  if (amend.is_needed(may_have_lowest)) {
    team.meet();
    if (team.member == 0) amend();
  }
}

}  // namespace jax_dsa
