// What the kernel is asked for, and how the blocks share out its tasks.

#pragma once

#include "common/divisor.cuh"
#include "sm90/attention_common/matrix.cuh"

namespace jax_dsa::sm90::attention::loss {

constexpr int kRows = 128;      // The heads of a task's members.
constexpr int kTileKeys = 128;  // The columns of one WGMMA.

// The operands from `indices` on cover a chunk of q's rows. Columns are slots, or else keys.
struct Problem {
  const char *q, *keys;
  const int32_t* corner;         // The chunk's first entry and query, or null for zeros.
  const int32_t* indices;        // [rows, columns], or null.
  const int32_t *starts, *ends;  // [rows]. The first may be null.
  const float* lse;              // [rows, heads], or null if that is what `out` is to hold.
  float* out;
  float scale;
  int all_queries, key_count;  // Of one entry of q, and of keys.
  int queries, heads, columns;
  int member_bits;  // A task has 2^member_bits rows for each of its queries.
  int tasks;
  Divisor splits, query_tiles;  // The tasks of one tile of queries, and the tiles of one entry.
};

struct Window {
  int start, end;
};

// A few neighbouring queries, its members, against a run of the tiles of columns that they see.
struct Task {
  int entry, first_row, members;
  Window seen;  // It starts with a whole tile.

  __device__ Task(const Problem& problem, uint32_t number) {
    const int tile = number / problem.splits, most = kRows >> problem.member_bits;
    const int first_query = tile % problem.query_tiles * most;
    entry = tile / problem.query_tiles;
    first_row = entry * problem.queries + first_query;
    members = min(most, problem.queries - first_query);

    const auto [start, end] = window(problem, lane());
    const int last = __reduce_max_sync(kAllLanes, start < end ? end : 0);
    const int first = __reduce_min_sync(kAllLanes, start < end ? start & -kTileKeys : last);
    const int tiles = (last - first + kTileKeys - 1) / kTileKeys;
    const int length = (tiles + problem.splits.value() - 1) / problem.splits * kTileKeys;
    seen.start = first + number % problem.splits * length;
    seen.end = min(seen.start + length, last);
  }

  __device__ bool is_empty() const { return seen.start >= seen.end; }

  __device__ Window window(const Problem& problem, int member) const {
    if (member >= members) return {};
    return {problem.starts ? max(problem.starts[first_row + member], 0) : 0,
            min(problem.ends[first_row + member], problem.columns)};
  }

  // Which of the members' heads a row holds, or kAbsent.
  __device__ uint32_t head_in(const Problem& problem, int row) const {
    const int member = row >> problem.member_bits, head = row - (member << problem.member_bits);
    return member < members && head < problem.heads ? member * problem.heads + head : kAbsent;
  }

  // The key in a column. It is not below `key_count` if there is none.
  __device__ uint32_t key_in(const Problem& problem, int column) const {
    if (column >= seen.end) return kAbsent;
    return problem.indices ? problem.indices[int64_t{first_row} * problem.columns + column]
                           : column;
  }
};

// Causal windows grow longer, so the blocks take tasks from the last, in alternating directions.
template <typename Visit>
__device__ inline void for_each_task(const Problem& problem, Visit visit) {
  int turn = blockIdx.x;
  for (int left = problem.tasks; turn < left; left -= gridDim.x, turn = gridDim.x - 1 - turn) {
    visit(Task(problem, left - 1 - turn));
  }
}

}  // namespace jax_dsa::sm90::attention::loss
