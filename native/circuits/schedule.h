// Cache blocking: gates are gathered into passes, each of which reads and writes the state once.
//
// A pass picks some bits of the index. The amplitudes that differ in those alone form a tile, which
// fits a core's cache and takes all the gates of the pass. Only a matrix's own wires must lie in
// the tile. A control or a phase on another wire is the same all over it.
//
// The bits of an index within a tile are its slots. The lowest number the lanes of a vector, and
// are never a matrix's: a wire is swapped out of the lanes first, so every product is elementwise.
#pragma once

#include <vector>

#include "fusion.h"

namespace quantumdyn::circuits {

struct Tiling {
  int lane_bits;
  int run_bits;  // the lowest bits are in every tile, so that memory is read in long runs
  int tile_bits;
};

// Controls, by the slots of a tile and by the bits outside it.
struct Controls {
  Bits slots = 0;
  Bits slot_values = 0;
  Bits outside = 0;
  Bits outside_values = 0;

  bool admits(Index tile_start) const { return (tile_start & outside) == outside_values; }
};

struct Phase {
  const Element* element;
  Controls controls;
};

struct Step {
  enum Kind : std::uint8_t { kMatrix, kPhases, kLaneSwap };

  Kind kind;
  std::vector<int> slots;  // of a matrix; or a lane's and the one that it is swapped with
  const Gate* gate = nullptr;
  Controls controls = {};
  std::vector<Phase> phases = {};
  Index first_number = 0;  // of its entries or phases, among those of the pass
};

struct Pass {
  Bits tile = 0;
  // From all zeros, no amplitude with one of these bits has been written yet, and all are zero.
  Bits blank = 0;
  bool fills = false;      // the whole state must stand in memory after it
  std::vector<int> exits;  // the slot whose wire is stored in each of the tile's bits
  std::vector<Step> steps;
  Index numbers = 0;
  // One that follows the pass, and the bit that then holds its wire.
  const Element* measurement = nullptr;
  int measured_bit = 0;
};

struct Schedule {
  int qubits;  // more than the circuit's, if those are too few to fill vectors
  int tile_bits;
  std::vector<std::vector<Gate>> gates;
  std::vector<Pass> passes;
};

Schedule scheduled(const Circuit& circuit, Tiling tiling, bool is_from_zero);

}  // namespace quantumdyn::circuits
