// How much of each kind of work a schedule holds, for the performance model.
#pragma once

#include <array>

#include "phases.h"

namespace quantumdyn::circuits {

// As `KERNELS` in quantumdyn/circuits/native/calls.py. Most are counted in amplitudes.
enum Kernel : std::uint8_t {
  kPassCount,
  kTileCopies,
  kLightSweeps,  // a swap with the lanes or a single phase, which only load and store
  kOneQubit,
  kTwoQubits,
  kWideProducts,  // of an entry and an amplitude
  kPhaseSweeps,
  kMixedPhaseSweeps,
  kPhaseTables,  // phases, once for each tile
  kKernels,
};

inline std::array<double, kKernels> counted(const Schedule& schedule, int lane_bits) {
  std::array<double, kKernels> counts{};
  const auto tile = static_cast<double>(bit(schedule.tile_bits));
  const Bits columns = (bit((schedule.tile_bits - lane_bits + 1) / 2) - 1) << lane_bits;
  // The share of the vectors that a step visits. Controls in the lanes spare nothing.
  const auto share = [&](const Controls& controls) {
    return std::exp2(-count_of(controls.outside) - count_of(controls.slots >> lane_bits));
  };
  const auto is_mixed = [&](const Phase& phase) {
    const Bits slots = phase.controls.slots >> lane_bits << lane_bits;
    return (slots & columns) != 0 && (slots & ~columns) != 0;
  };
  for (const Pass& pass : schedule.passes) {
    const double all = std::exp2(schedule.qubits - schedule.tile_bits);
    const double tiles = all * std::exp2(-count_of(pass.blank & ~pass.tile));
    const double amplitudes = tiles * tile;
    counts[kPassCount] += 1;
    counts[kTileCopies] += (pass.fills ? all : tiles) * tile;
    // A measurement reads the state, which is about half of a copy.
    if (pass.measurement != nullptr) counts[kTileCopies] += all * tile / 2;
    for (const Step& step : pass.steps) {
      const auto phases = std::ssize(step.phases);
      if (step.kind == Step::kLaneSwap) {
        counts[kLightSweeps] += amplitudes;
      } else if (step.kind == Step::kMatrix) {
        const auto width = std::min<Index>(std::ssize(step.slots), 3);
        const auto products = static_cast<double>(width == 3 ? step.gate->size() : 1);
        counts[kLightSweeps + width] += amplitudes * share(step.controls) * products;
      } else if (phases <= kFewPhases) {
        for (const Phase& p : step.phases) counts[kLightSweeps] += amplitudes * share(p.controls);
      } else {
        const bool has_mixed = std::ranges::any_of(step.phases, is_mixed);
        counts[has_mixed ? kMixedPhaseSweeps : kPhaseSweeps] += amplitudes;
        for (const Phase& p : step.phases) counts[kPhaseTables] += tiles * share(p.controls);
      }
    }
  }
  return counts;
}

}  // namespace quantumdyn::circuits
