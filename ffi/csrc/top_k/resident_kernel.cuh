// The kernel for rows that fit in registers. One block, or one cluster, selects from one row.

#pragma once

#include "top_k/output.cuh"
#include "top_k/resident.cuh"
#include "top_k/sort.cuh"

namespace jax_dsa::top_k {

template <typename Block, template <typename> class Team>
struct ResidentShared {
  typename Block::Shared block;
  typename Team<Block>::Shared team;
};

template <typename Score, uint32_t kThreads, template <typename> class Team, typename Epilogue,
          uint32_t kPerThread>
__global__ void __launch_bounds__(kThreads, kPerThread > 16 ? 1 : 1024 / kThreads)
    resident_kernel(const Problem problem, const Schedule schedule,
                    const __grid_constant__ Epilogue epilogue) {
  using Block = Block<kThreads, false>;
  using Row = ResidentRow<Score, kPerThread, Block, Team<Block>>;
  auto& shared = shared_memory<ResidentShared<Block, Team>>();
  Block block(shared.block);
  Team<Block> team(block, shared.team);
  Candidate* const winners = block.shared.winners;
  const uint32_t k = problem.k;

  // Window
  const Span span = wait_for_window<Epilogue>(problem, schedule);
  const Window<Score> window = open_window<Score>(problem, span);

  // Winners
  OutputRange own = {0, span.length};
  bool may_have_lowest = true;
  if (__builtin_expect(span.length > k, true)) {
    Row row(block, team, window, schedule.is_guarded);
    team.set_size((window.end - 1) / Row::kLength + 1);
    if (team.member >= team.size) return;
    own = row.select(k);
    may_have_lowest = row.may_have_lowest;
  } else {
    team.set_size(1);
    if (team.member) return;
#pragma unroll 1
    for (uint32_t i = block.thread; i < own.count; i += kThreads) {
      winners[i].position = window.begin + i;
    }
  }

  // Output
  if (problem.by_score || problem.values) {
#pragma unroll 4
    for (uint32_t i = block.thread; i < own.count; i += kThreads) {
      winners[i].key = window.key_at(winners[i].position);
    }
  }
  if (problem.by_score) {
    if (team.size > 1) {
      team.hand_winners_to_first(own.first, own.count, k);
      if (team.member) return;
      own.count = k;
    }
    if (own.count > 1) sort_winners(block, own.count);
  }
  const Slots slots = {result_row() * k + own.first, own.count, span.length > k ? own.count : k};
  write_results(block, problem, slots, span, window);
  if (schedule.splits == 1 && epilogue.is_needed(may_have_lowest)) {
    team.sync();
    if (team.member == 0) epilogue();
  }
}

}  // namespace jax_dsa::top_k
