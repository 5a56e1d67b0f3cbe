// A task's walk over keys, and the masks that keep each row to its own. README.md has the design.

#pragma once

#include "common/warp.cuh"
#include "sm90/common/fragment.cuh"
#include "sm90/grouped_common/problem.cuh"

namespace jax_dsa::sm90::attention::grouped {

constexpr int kAllMembers = -1;

// A walk goes through the places from `first` to `last`, `kKeys` in a step. A place is a position
// under windows, a slot of the tile's union, or failing that a slot of its rows of indices.
template <int kKeys>
class Walk {
  static constexpr int kMaskBits = kKeys / 4;  // A thread has so many columns of a step.

 public:
  // For all members, or for one alone.
  __device__ Walk(const Task& task, int only) : task(task), only(only) {
    const uint32_t size = task.problem.indices && only == kAllMembers
                              ? task.problem.unions.size(task.in_launch)
                              : Unions::kNone;
    is_union = size != Unions::kNone;
    if (is_union) {
      first = 0, last = size;
      return;
    }
    for (uint32_t member = lane(); member < task.members; member += 32) {
      const int2 own = places_of(member);
      if (own.x < own.y) first = min(first, own.x), last = max(last, own.y);
      if (includes(member)) common = {max(common.x, own.x), min(common.y, own.y)};
    }
    common = {__reduce_max_sync(kAllLanes, common.x), __reduce_min_sync(kAllLanes, common.y)};
    last = __reduce_max_sync(kAllLanes, last);
    first = min(__reduce_min_sync(kAllLanes, first), last);
  }

  __device__ int steps() const { return max((last - first + kKeys - 1) / kKeys, 1); }

  __device__ bool includes(uint32_t member) const {
    return member < task.members && (only == kAllMembers || member == only);
  }

  // It is absent unless it is below `table_keys`.
  __device__ uint32_t key_at(int step, uint32_t column) const {
    const Problem& problem = task.problem;
    const uint32_t place = first + step * kKeys + column;
    if (place >= last) return kAbsent;
    if (is_union) return __ldg(problem.unions.keys(task.in_launch) + place);
    if (problem.indices) {
      return __ldg(problem.indices + size_t{task.first_query} * problem.slots.value() + place);
    }
    if (!problem.page_table) return place;
    const size_t pages_before = size_t{task.entry} * (problem.positions / problem.page_size);
    const uint32_t page = __ldg(problem.page_table + pages_before + place / problem.page_size);
    return page < problem.pages ? page * problem.page_size.value() + place % problem.page_size
                                : kAbsent;
  }

  // Finds the masks of this thread's rows in `kRows / 2` slabs of 64 rows. Over a union that only
  // starts their loads, so it pays to be a step ahead.
  template <int kRows>
  __device__ void find_masks(uint32_t (&masks)[kRows], uint32_t first_row, int step) const {
    const Problem& problem = task.problem;
    const int place = first + step * kKeys;
    const auto member = [&](int i) {
      return (first_row + i / 2 * kPanelSide + accumulator_row(i % 2)) / problem.heads;
    };
    if (is_union) {
      const uint32_t* words =
          problem.unions.masks(task.in_launch) + uint32_t(place) / kSlotsPerMask * 4 + lane() % 4;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const bool exists = member(i) < task.members && place < last;
        masks[i] = exists ? __ldg(words + member(i) * (problem.unions.capacity / 32)) : 0;
      }
      return;
    }
    const uint32_t present = problem.indices || problem.page_table ? mask_of_keys(step) : ~0u;
#pragma unroll
    for (uint32_t& mask : masks) mask = present;
    if (common.x <= place && place + kKeys <= common.y) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int2 own = places_of(member(i));
      masks[i] &= (columns_from(own.x - place) & ~columns_from(own.y - place)) << first_bit(step);
    }
  }

  // Sets the entries of a step that this thread's two rows do not own.
  __device__ static void apply(float (&x)[kKeys / 2], uint32_t upper, uint32_t lower, int step,
                               float fill) {
    const uint32_t masks[2] = {upper >> first_bit(step), lower >> first_bit(step)};
    if (__all_sync(kAllLanes, ~(masks[0] & masks[1]) << (32 - kMaskBits) == 0)) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int bit = 0; bit < kMaskBits; ++bit) {
        if (!(masks[row] & 1u << bit)) x[bit / 2 * 4 + 2 * row + bit % 2] = fill;
      }
    }
  }

 private:
  __device__ static int first_bit(int step) { return uint32_t(step) * kMaskBits % 32; }

  // The bits of this thread's columns from `column` on.
  __device__ static uint32_t columns_from(int column) {
    column = max(column, 0);
    const int before = column / 8 * 2 + min(max(column % 8 - int(lane() % 4 * 2), 0), 2);
    return __funnelshift_lc(0, ~0u, before);
  }

  // The bits of this thread's columns that hold a key, repeated to fill the word.
  __device__ uint32_t mask_of_keys(int step) const {
    uint32_t present = 0;
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {
      const uint32_t key = key_at(step, lane() % kMaskBits / 2 * 8 + 2 * owner + lane() % 2);
      const uint32_t bits = __ballot_sync(kAllLanes, key < task.problem.table_keys);
      if (lane() % 4 == owner) present = bits;
    }
    return present;
  }

  __device__ int2 places_of(uint32_t member) const {
    const Problem& problem = task.problem;
    if (!includes(member)) return {0, 0};
    if (problem.indices) {
      return make_int2(member * problem.slots.value(), (member + 1) * problem.slots.value());
    }
    const uint32_t query = task.first_query + member;
    const auto clipped = [&](int place) { return min(max(place, 0), int(problem.positions)); };
    return {problem.starts ? clipped(__ldg(problem.starts + query)) : 0,
            clipped(__ldg(problem.ends + query))};
  }

  const Task& task;
  const int only;
  bool is_union;
  int first = INT32_MAX, last = 0;
  int2 common = {0, INT32_MAX};  // The places that every member owns.
};

// Walks for all members. A product spreads NaN even through a masked weight of 0, so if `walk` says
// that a result is not finite, each member then walks alone. The whole block must agree on that.
template <typename Walker>
__device__ inline void walk_until_exact(const Task& task, Walker walk) {
#pragma unroll 1
  for (int only = kAllMembers; only < int(task.members); ++only) {
    if (!walk(only) && only == kAllMembers) return;
  }
}

}  // namespace jax_dsa::sm90::attention::grouped
