// How the launches of one call agree, on the device, whether its queries share keys.
//
// attention_unions/README.md lists those launches.

#pragma once

#include <cstdint>

#include "sm90/common/math.cuh"

namespace jax_dsa::sm90::attention {

enum class Launch { kOnly, kUnions, kFallback };

// No launch writes a field that it reads, so all its threads agree on whether to run.
struct Verdict {
  uint32_t sampled_keys, sampled_slots;  // In some unions, and in the indices that they stand for.
  uint32_t declined;                     // The unions would not pay, or cannot be made.
  uint32_t spoilt;                       // A NaN may have spread through a masked weight of 0.
};

template <Launch kLaunch>
__device__ inline bool is_needed(const Verdict* verdict) {
  if (kLaunch == Launch::kOnly) return true;
  return kLaunch == Launch::kUnions ? !verdict->declined : verdict->declined || verdict->spoilt;
}

template <typename Element>
__device__ inline void spoil_unless_finite(Verdict* verdict, uint4 piece) {
  constexpr auto flag = flag_non_finite<Element>;
  if (flag(piece.x) | flag(piece.y) | flag(piece.z) | flag(piece.w)) verdict->spoilt = 1;
}

}  // namespace jax_dsa::sm90::attention
