// Exact top-k on the CPU. One task of XLA's thread pool selects one row at a time: a floor
// guessed from a sample rules out most columns, and a selection among the rest finishes.
// README.md gives the format of the call.

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

constexpr int kSampleStride = 31;  // A prime, so that few periodic rows fool the sample.
constexpr int kBlock = 32;
constexpr int64_t kScoresPerTask = 1 << 16;  // Less work than this is not worth a thread.

// A table of 1 << i, because baseline x86 has no vector shift by differing amounts.
constexpr auto kBit = [] {
  std::array<uint32_t, kBlock> bits{};
  for (int i = 0; i < kBlock; ++i) bits[i] = 1u << i;
  return bits;
}();

// A floating-point format, handled as its bits so that denormals and NaN payloads survive.
template <typename BitsT, BitsT kInfinity>
struct Format {
  using Bits = BitsT;
  static constexpr int kWidth = 8 * sizeof(Bits);
  static constexpr Bits kSign = Bits{1} << (kWidth - 1);
  static constexpr Bits kMinusInfinity = kSign | kInfinity;

  // An integer that orders as the scores rank: the zeros tie, and all NaNs tie at the top.
  static uint32_t Key(Bits bits) {
    const int32_t magnitude = bits & (kSign - 1);
    const int32_t value = bits & kSign ? -magnitude : magnitude;
    const int32_t rank = magnitude > int32_t{kInfinity} ? int32_t{kInfinity} + 1 : value;
    return (static_cast<uint32_t>(rank) << (32 - kWidth)) ^ 0x80000000u;
  }
};

using Float32 = Format<uint32_t, 0x7f800000>;
using BFloat16 = Format<uint16_t, 0x7f80>;
using Float16 = Format<uint16_t, 0x7c00>;

// A key above the complement of its column, so that the larger candidate always wins.
using Candidate = uint64_t;
Candidate MakeCandidate(uint32_t key, uint32_t column) { return Candidate{key} << 32 | ~column; }
uint32_t Column(Candidate candidate) { return ~static_cast<uint32_t>(candidate); }

// Selects from rows, reusing its buffers between them.
class Selector {
 public:
  // The best k of the columns [start, end), by ascending column or best first.
  template <typename F>
  const std::vector<Candidate>& Select(const typename F::Bits* row, int64_t start, int64_t end,
                                       int64_t k, bool by_score) {
    Gather<F>(row, start, end, GuessFloor<F>(row, start, end, k));
    if (static_cast<int64_t>(winners_.size()) < std::min(k, end - start)) {
      Gather<F>(row, start, end, 0);  // The guess was too high.
    }
    if (static_cast<int64_t>(winners_.size()) > k) KeepBest(k);
    if (by_score) SortByScore();
    return winners_;
  }

 private:
  // A key that a few more than k columns most likely reach, judging by a sample.
  template <typename F>
  uint32_t GuessFloor(const typename F::Bits* row, int64_t start, int64_t end, int64_t k) {
    sample_.clear();
    for (int64_t i = start; i < end; i += kSampleStride) sample_.push_back(F::Key(row[i]));
    const double expected = static_cast<double>(k) / kSampleStride;
    const size_t rank = expected + 3 * std::sqrt(expected) + 2;
    if (rank >= sample_.size()) return 0;
    std::nth_element(sample_.begin(), sample_.begin() + rank, sample_.end(), std::greater<>());
    return sample_[rank];
  }

  // Collects every column whose key reaches the floor, in column order.
  template <typename F>
  void Gather(const typename F::Bits* row, int64_t start, int64_t end, uint32_t floor) {
    winners_.clear();
    for (; start + kBlock <= end; start += kBlock) {
      // This loop vectorizes, and its mask spares a branch per column.
      uint32_t keys[kBlock], mask = 0;
      for (int i = 0; i < kBlock; ++i) {
        keys[i] = F::Key(row[start + i]);
        mask |= kBit[i] & -uint32_t{keys[i] >= floor};
      }
      for (; mask; mask &= mask - 1) {
        const int i = __builtin_ctz(mask);
        winners_.push_back(MakeCandidate(keys[i], start + i));
      }
    }
    for (; start < end; ++start) {
      const uint32_t key = F::Key(row[start]);
      if (key >= floor) winners_.push_back(MakeCandidate(key, start));
    }
  }

  void KeepBest(int64_t k) {
    spare_ = winners_;
    std::nth_element(spare_.begin(), spare_.begin() + (k - 1), spare_.end(), std::greater<>());
    const Candidate last = spare_[k - 1];
    Candidate* next = winners_.data();
    for (Candidate candidate : winners_) {
      *next = candidate;
      next += candidate >= last;
    }
    winners_.resize(k);
  }

  // A stable radix sort of the keys, which leaves ties in column order.
  void SortByScore() {
    if (winners_.size() < 128) return std::sort(winners_.begin(), winners_.end(), std::greater<>());
    spare_.resize(winners_.size());
    for (int shift = 32; shift < 64; shift += 8) {
      const auto digit = [shift](Candidate candidate) { return ~candidate >> shift & 255; };
      std::array<uint32_t, 257> slots{};
      for (Candidate candidate : winners_) ++slots[digit(candidate) + 1];
      std::partial_sum(slots.begin(), slots.end(), slots.begin());
      for (Candidate candidate : winners_) spare_[slots[digit(candidate)]++] = candidate;
      winners_.swap(spare_);
    }
  }

  std::vector<uint32_t> sample_;
  std::vector<Candidate> winners_, spare_;
};

// One call's buffers. An operand or result that is absent is null.
struct Problem {
  int64_t rows, columns, k;
  bool by_score;
  const void* scores;
  const int32_t* starts;
  const int32_t* ends;
  const void* offsets;
  void* values;
  void* indices;
};

// Index is unsigned, so that adding an offset wraps as it does in XLA.
template <typename F, typename Index>
void SelectRow(const Problem& p, int64_t row, Selector& selector) {
  using Bits = typename F::Bits;
  const Bits* scores = static_cast<const Bits*>(p.scores) + row * p.columns;
  const int64_t start = p.starts ? std::clamp<int64_t>(p.starts[row], 0, p.columns) : 0;
  const int64_t end = p.ends ? std::clamp<int64_t>(p.ends[row], 0, p.columns) : p.columns;
  const auto& winners = selector.Select<F>(scores, start, end, p.k, p.by_score);

  const Index offset = p.offsets ? static_cast<const Index*>(p.offsets)[row] : 0;
  Index* indices = static_cast<Index*>(p.indices) + row * p.k;
  for (Candidate winner : winners) *indices++ = Column(winner) + offset;
  std::fill_n(indices, p.k - winners.size(), ~Index{0});
  if (!p.values) return;
  Bits* values = static_cast<Bits*>(p.values) + row * p.k;
  for (Candidate winner : winners) *values++ = scores[Column(winner)];
  std::fill_n(values, p.k - winners.size(), F::kMinusInfinity);
}

using RowFunction = void (*)(const Problem&, int64_t, Selector&);

template <typename Index>
RowFunction RowFunctionFor(ffi::DataType scores) {
  if (scores == ffi::F32) return SelectRow<Float32, Index>;
  if (scores == ffi::BF16) return SelectRow<BFloat16, Index>;
  if (scores == ffi::F16) return SelectRow<Float16, Index>;
  return nullptr;
}

template <typename Buffer>
void* DataOrNull(const Buffer& buffer) {
  return buffer.element_count() ? buffer.untyped_data() : nullptr;
}

ffi::Future Finished(ffi::Error error) {
  ffi::CountDownPromise promise(1);
  ffi::Future future(promise);
  promise.CountDown(error);
  return future;
}

ffi::Future TopK(ffi::ThreadPool pool, ffi::AnyBuffer scores, ffi::BufferR1<ffi::S32> starts,
                 ffi::BufferR1<ffi::S32> ends, ffi::AnyBuffer offsets,
                 ffi::Result<ffi::AnyBuffer> values, ffi::Result<ffi::AnyBuffer> indices,
                 ffi::Result<ffi::AnyBuffer> /*scratch*/, bool by_score) {
  const ffi::DataType index_type = indices->element_type();
  const RowFunction select_row =
      index_type == ffi::S32   ? RowFunctionFor<uint32_t>(scores.element_type())
      : index_type == ffi::S64 ? RowFunctionFor<uint64_t>(scores.element_type())
                               : nullptr;
  if (!select_row || scores.dimensions().size() != 2 || indices->dimensions().size() != 2 ||
      scores.dimensions()[1] > INT32_MAX) {
    return Finished(ffi::Error::InvalidArgument(
        "top_k takes float32, bfloat16 or float16 scores[rows, N] with N below 2^31, and gives "
        "int32 or int64 indices[rows, k]"));
  }
  const Problem problem{scores.dimensions()[0],
                        scores.dimensions()[1],
                        indices->dimensions()[1],
                        by_score,
                        scores.untyped_data(),
                        static_cast<const int32_t*>(DataOrNull(starts)),
                        static_cast<const int32_t*>(DataOrNull(ends)),
                        DataOrNull(offsets),
                        DataOrNull(*values),
                        indices->untyped_data()};
  if (indices->element_count() == 0) return Finished(ffi::Error::Success());

  const int64_t useful_tasks = std::min<int64_t>(scores.element_count() / kScoresPerTask,
                                                 std::min(problem.rows, pool.num_threads()));
  const int64_t tasks = std::max<int64_t>(useful_tasks, 1);
  ffi::CountDownPromise promise(tasks);
  ffi::Future future(promise);
  // Tasks take rows from one counter, since causal windows make the rows unequal.
  auto task = [=, next_row = std::make_shared<std::atomic<int64_t>>(0)]() mutable {
    Selector selector;
    for (int64_t row; (row = (*next_row)++) < problem.rows;) select_row(problem, row, selector);
    promise.CountDown();
  };
  for (int64_t i = 1; i < tasks; ++i) pool.Schedule(decltype(task)(task));
  task();
  return future;
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaTopKV1, TopK,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()           // scores
                                  .Arg<ffi::BufferR1<ffi::S32>>()  // starts
                                  .Arg<ffi::BufferR1<ffi::S32>>()  // ends
                                  .Arg<ffi::AnyBuffer>()           // offsets
                                  .Ret<ffi::AnyBuffer>()           // values
                                  .Ret<ffi::AnyBuffer>()           // indices
                                  .Ret<ffi::AnyBuffer>()           // scratch
                                  .Attr<bool>("by_score"));
