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

// The channels of keys and of values. With a tail, the last channels of queries and keys lie in
// arrays of their own, and the rest of each key lies just before its value.
template <int kKeyChannels, int kValueChannels = kKeyChannels, int kTailChannels = 0>
struct Widths {
  static constexpr int kKey = kKeyChannels, kValue = kValueChannels, kTail = kTailChannels;
  static constexpr int kBody = kKey - kTail;
  static constexpr int kStride = kTail ? kBody + kValue : kKey;  // From group to group.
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

  // Only for widths with a tail.
  const char* q_tails;    // [entries, queries, groups, heads, tail]
  const char* key_tails;  // [entries, table_keys, tail], for all the groups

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

  // The numbers of the task's first vector in q, in keys and in the keys' tails.
  __device__ size_t first_head() const {
    return (size_t{first_query} * problem.groups + group) * problem.heads.value();
  }

  __device__ size_t first_key() const {
    return (problem.page_table ? 0 : size_t{entry} * problem.table_keys) * problem.groups + group;
  }

  __device__ size_t first_tail() const { return size_t{entry} * problem.table_keys; }

  // How far a row's vector lies from the first.
  __device__ uint32_t head_of(uint32_t row) const {
    const uint32_t member = row / problem.heads;
    return member < members ? row + member * (problem.groups - 1) * problem.heads.value() : kAbsent;
  }

  // A warp starts to copy 32 rows from an array with a vector of `kWidth` for each head.
  template <int kWidth, int kFirst = 0, int kEnd = kWidth, typename To>
  __device__ void load_heads(To& to, uint32_t first_row, const char* array) const {
    to.template gather<32, kFirst, kEnd>(first_row, array + first_head() * 2 * kWidth, 2 * kWidth,
                                         head_of(first_row + lane()), kAbsent);
  }

  template <typename W, int kRows>
  __device__ void load_queries(Matrix<kRows, W::kKey>& to, uint32_t first_row) const {
    load_heads<W::kKey, 0, W::kBody>(to, first_row, problem.q);
    if constexpr (W::kTail > 0)
      load_heads<W::kTail, W::kBody, W::kKey>(to, first_row, problem.q_tails);
  }

  // Each warp of a warpgroup starts to copy a quarter of the rows. Lane i has the key of its row i.
  template <typename W, int kKeys>
  __device__ void load_keys(Matrix<kKeys, W::kKey>& to, uint32_t key) const {
    load_vectors<W::kStride, W::kBody>(to, problem.keys, key);
    if constexpr (W::kTail > 0) {
      const char* tails = problem.key_tails + first_tail() * 2 * W::kTail;
      to.template gather<kKeys / 4, W::kBody>(warp() * (kKeys / 4), tails, 2 * W::kTail, key,
                                              problem.table_keys);
    }
  }

  template <typename W, int kKeys>
  __device__ void load_values(Matrix<kKeys, W::kValue>& to, uint32_t key) const {
    load_vectors<W::kStride, W::kValue>(to, problem.values, key);
  }

 private:
  template <int kStride, int kEnd, int kKeys, int kChannels>
  __device__ void load_vectors(Matrix<kKeys, kChannels>& to, const char* table,
                               uint32_t key) const {
    to.template gather<kKeys / 4, 0, kEnd>(warp() * (kKeys / 4), table + first_key() * 2 * kStride,
                                           problem.groups * 2 * kStride, key, problem.table_keys);
  }
};

}  // namespace jax_dsa::sm90::attention::grouped
