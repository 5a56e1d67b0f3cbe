// What the decode indexer scores, and how a column of its scores leads to a key.
//
// A column is a position, unless there are candidates. Then the columns list their keys in order.

#pragma once

#include <cuda.h>

#include <cstdint>

namespace jax_dsa::sm90::indexer_decode {

constexpr int kChannels = 128;
constexpr int kShortestRun = 8;

// FP8 values with a float32 scale, or FP4 codes with four scale bytes.
struct Vectors {
  const uint8_t* values;
  const uint32_t* scales;
  bool is_fp4;
};

enum class WeightType { kFloat32, kBFloat16, kFloat16 };

struct Problem {
  Vectors q, keys;
  const void* weights;
  WeightType weight_type;
  const int32_t *starts, *ends, *page_table, *blocks, *first_entry;  // Null when absent.
  float* scores;
  int entries, queries, heads;  // A row is one query of one entry.
  int positions, columns, pages;
  int page_bits, block_bits, run_bits;
  CUtensorMap key_map;  // For FP8 keys. Its box is a run.
};

struct alignas(8) Window {
  int start, end;

  __device__ bool is_empty() const { return start >= end; }
  __device__ bool holds(int x) const { return x >= start && x < end; }
};

__device__ inline Window clipped(const int32_t* starts, const int32_t* ends, int row, int size) {
  return {starts ? max(starts[row], 0) : 0, ends ? min(ends[row], size) : size};
}

// Candidates ascend, so no key's column lies beyond its position.
__device__ inline Window column_window(const Problem& problem, int row) {
  return clipped(problem.blocks ? nullptr : problem.starts, problem.ends, row, problem.columns);
}

// Keys that lie side by side from `slot` on, and those of their columns that count.
struct Run {
  int slot;
  Window present;
};

// Finds the keys of one row, or of neighbouring rows that have no candidates.
class KeyFinder {
 public:
  __device__ KeyFinder(const Problem& problem, int entry, int row, Window columns)
      : problem_(problem), columns_(columns), visible_(columns) {
    entry_ = entry + (problem.first_entry ? *problem.first_entry : 0);
    if (problem.blocks) {
      blocks_ = problem.blocks + int64_t{row} * (problem.columns >> problem.block_bits);
      visible_ = clipped(problem.starts, problem.ends, row, problem.positions);
    }
  }

  // -1 outside the window.
  __device__ int position(int column) const {
    const int found = columns_.holds(column) ? any_position(column) : -1;
    return visible_.holds(found) ? found : -1;
  }

  // With no key in it, a run stands on slot 0.
  __device__ Run run(int column, int size) const {
    const int first = column < columns_.end ? any_position(column) : -1, first_slot = slot(first);
    if (first_slot < 0 || visible_.is_empty()) return {};
    return {first_slot,
            {column + max(visible_.start - first, 0), column + min(visible_.end - first, size)}};
  }

  // The key's row in its array, or -1 if there is none.
  __device__ int slot(int position) const {
    if (!problem_.page_table) return position < 0 ? -1 : entry_ * problem_.positions + position;
    const int bits = problem_.page_bits;
    const int32_t* table = problem_.page_table + int64_t{entry_} * (problem_.positions >> bits);
    const uint32_t page = position < 0 ? -1 : table[position >> bits];
    return page < problem_.pages ? int(page << bits) | position & (1 << bits) - 1 : -1;
  }

 private:
  __device__ int any_position(int column) const {
    if (!blocks_) return column;
    const int bits = problem_.block_bits;
    const uint32_t block = blocks_[column >> bits];
    const int position = block << bits | column & (1 << bits) - 1;
    return block <= problem_.positions >> bits && position < problem_.positions ? position : -1;
  }

  const Problem& problem_;
  Window columns_, visible_;
  int entry_;
  const int32_t* blocks_ = nullptr;
};

}  // namespace jax_dsa::sm90::indexer_decode
