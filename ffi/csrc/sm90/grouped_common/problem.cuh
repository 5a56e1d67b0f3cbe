// What both passes of attention with grouped heads are asked for, and one block's share of it.

#pragma once

#include <cstdint>

#include "common/divisor.cuh"
#include "sm90/attention_common/matrix.cuh"

namespace jax_dsa::sm90::attention::grouped {

constexpr int kSlotsPerMask = 128;  // The four lanes that share a row each have a word for these.

// The unions of a chunk of tiles. README.md has the layout of each.
struct Unions {
  static constexpr uint32_t kNone = UINT32_MAX;  // The size of a union that could not be made.

  uint32_t* words;
  uint32_t tile_words, capacity;

  __device__ uint32_t* keys(uint32_t tile) const { return words + size_t{tile} * tile_words; }
  __device__ uint32_t* masks(uint32_t tile) const { return keys(tile) + capacity; }
  __device__ uint32_t& size(uint32_t tile) const { return keys(tile)[tile_words - 1]; }
};

// A tile is neighbouring queries of one batch entry. Its rows are their heads in one group.
struct Problem {
  const char* q;              // [entries, queries, groups, heads, channels]
  const char* keys;           // [entries, table_keys, groups, channels]. A pool has one entry.
  const char* values;         // As keys.
  const int32_t* indices;     // [entries, queries, slots], or null for windows
  const int32_t* starts;      // [entries, queries] or null
  const int32_t* ends;        // [entries, queries], or null for indices
  const int32_t* page_table;  // [entries, positions / page_size] or null
  uint32_t queries, groups, table_keys, positions, pages;
  Divisor heads, slots, page_size;
  float scale;

  // Of one launch.
  uint32_t tile_queries, first_tile, tiles;
  Divisor entry_tiles, groups_at_once;
  Unions unions;
};

// The members of a tile are its queries, counted from 0.
struct Tile {
  uint32_t in_launch, entry, first_query, members;  // The query counts through all entries.

  __device__ Tile(const Problem& problem, uint32_t in_launch) : in_launch(in_launch) {
    const uint32_t number = problem.first_tile + in_launch;
    const uint32_t in_entry = number % problem.entry_tiles * problem.tile_queries;
    entry = number / problem.entry_tiles;
    first_query = entry * problem.queries + in_entry;
    members = min(problem.tile_queries, problem.queries - in_entry);
  }
};

// Later queries tend to see more keys, so they go first, and short tasks fill the last wave.
struct Task : Tile {
  const Problem& problem;
  uint32_t group;

  __device__ explicit Task(const Problem& problem)
      : Tile(problem, problem.tiles - 1 - blockIdx.x / problem.groups_at_once),
        problem(problem),
        group(blockIdx.y * problem.groups_at_once.value() + blockIdx.x % problem.groups_at_once) {}

  // The numbers of the task's first vector in q, and of the first in keys.
  __device__ size_t first_head() const {
    return (size_t{first_query} * problem.groups + group) * problem.heads.value();
  }

  __device__ size_t first_key() const {
    return (problem.page_table ? 0 : size_t{entry} * problem.table_keys) * problem.groups + group;
  }

  // How far a row's vector lies from the first.
  __device__ uint32_t head_of(uint32_t row) const {
    const uint32_t member = row / problem.heads;
    return member < members ? row + member * (problem.groups - 1) * problem.heads.value() : kAbsent;
  }

  // A warp starts to copy 32 rows from an array like q.
  template <int kRows, int kChannels>
  __device__ void load_heads(Matrix<kRows, kChannels>& to, uint32_t first_row,
                             const char* array) const {
    to.template gather<32>(first_row, array + first_head() * 2 * kChannels, 2 * kChannels,
                           head_of(first_row + lane()), kAbsent);
  }
};

}  // namespace jax_dsa::sm90::attention::grouped
