#include "schedule.h"

#include <algorithm>
#include <deque>
#include <numeric>

namespace quantumdyn::circuits {
namespace {

// A longer pass gains nothing, and would keep a user's Ctrl-C waiting.
constexpr Index kMostGatesInPass = 2048;
// How many gates that cannot be taken to look past, and how far to look for a wire's next use.
constexpr Index kPatience = 2048;
constexpr Index kForesight = 64;

Bits mask_of(const std::vector<int>& places) {
  Bits mask = 0;
  for (const int place : places) mask |= bit(place);
  return mask;
}

// The steps of one pass, as it follows which wire is in which slot.
class PassWriter {
 public:
  PassWriter(Pass& pass, std::vector<int>& wire_at, int lane_bits)
      : pass_(pass), wire_at_(wire_at), lane_bits_(lane_bits) {
    for (int place = 0; place < std::ssize(wire_at); ++place) {
      if ((pass.tile & bit(place)) == 0) continue;
      places_.push_back(place);
      in_slot_.push_back(wire_at[place]);
    }
  }

  void write(const std::vector<const Gate*>& gates) {
    for (Index i = 0; i < std::ssize(gates); ++i) {
      const Gate& gate = *gates[i];
      if (gate.is_phase()) {
        waiting_.insert(waiting_.end(), gate.elements.begin(), gate.elements.end());
        waiting_wires_ |= gate.wires;
        continue;
      }
      // Phases wait for as long as they commute, so that many are applied at once.
      if ((gate.targets & waiting_wires_) != 0) write_phases();
      for (const int wire : gate.matrix_wires) {
        if (slot_of(wire) < lane_bits_) swap(slot_of(wire), idlest(std::span(gates).subspan(i)));
      }
      Step step{Step::kMatrix, {}, &gate, placed(gate.controls, gate.values)};
      for (const int wire : gate.matrix_wires) step.slots.push_back(slot_of(wire));
      add(std::move(step), gate.size() * gate.size());
    }
    write_phases();
  }

  // Storing a tile may permute its bits at no cost. So every wire goes home if that is in the tile.
  void send_home(const std::vector<int>& homes) {
    std::vector<int> strays;
    for (const int place : places_) {
      if ((pass_.tile & bit(homes[wire_at_[place]])) == 0) strays.push_back(wire_at_[place]);
      wire_at_[place] = -1;
    }
    for (const int wire : in_slot_) {
      if ((pass_.tile & bit(homes[wire])) != 0) wire_at_[homes[wire]] = wire;
    }
    auto stray = strays.begin();
    for (const int place : places_) {
      if (wire_at_[place] < 0) wire_at_[place] = *stray++;
    }
    for (int lane = 0; lane < lane_bits_; ++lane) {
      const int wire = wire_at_[lane];
      if (slot_of(wire) == lane) continue;
      if (slot_of(wire) < lane_bits_) swap(slot_of(wire), lane_bits_);
      swap(lane, slot_of(wire));
    }
    for (const int place : places_) pass_.exits.push_back(slot_of(wire_at_[place]));
  }

 private:
  int slot_of(int wire) const {
    return static_cast<int>(std::ranges::find(in_slot_, wire) - in_slot_.begin());
  }

  // The slot above the lanes whose wire is needed last (Belady's rule for a cache).
  int idlest(std::span<const Gate* const> coming) const {
    Bits idle = 0;
    for (Index slot = lane_bits_; slot < std::ssize(in_slot_); ++slot) idle |= bit(in_slot_[slot]);
    for (const Gate* gate : coming.first(std::min(kForesight, std::ssize(coming)))) {
      const Bits still_idle = idle & ~mask_of(gate->matrix_wires);
      if (still_idle == 0) break;
      idle = still_idle;
    }
    // The lowest wires are likely to be those that the lanes must hold in the end.
    return slot_of(lowest_of(idle));
  }

  Controls placed(Bits wires, Bits values) const {
    Controls controls;
    for (; wires != 0; wires &= wires - 1) {
      const int wire = lowest_of(wires);
      const Bits value = values >> wire & 1;
      if (const int slot = slot_of(wire); slot < std::ssize(in_slot_)) {
        controls.slots |= bit(slot);
        controls.slot_values |= value << slot;
      } else {
        const auto place = static_cast<int>(std::ranges::find(wire_at_, wire) - wire_at_.begin());
        controls.outside |= bit(place);
        controls.outside_values |= value << place;
      }
    }
    return controls;
  }

  void add(Step step, Index numbers) {
    step.first_number = pass_.numbers;
    pass_.numbers += numbers;
    pass_.steps.push_back(std::move(step));
  }

  void swap(int lane, int slot) {
    std::swap(in_slot_[lane], in_slot_[slot]);
    add({Step::kLaneSwap, {lane, slot}}, 0);
  }

  void write_phases() {
    if (waiting_.empty()) return;
    Step step{Step::kPhases, {}};
    for (const Element* element : waiting_) {
      step.phases.push_back({element, placed(element->controls, element->values)});
    }
    add(std::move(step), std::ssize(waiting_));
    waiting_.clear();
    waiting_wires_ = 0;
  }

  Pass& pass_;
  std::vector<int>& wire_at_;
  int lane_bits_;
  std::vector<int> places_;
  std::vector<int> in_slot_;
  std::vector<const Element*> waiting_;
  Bits waiting_wires_ = 0;
};

class Scheduler {
 public:
  Scheduler(const Circuit& circuit, Tiling tiling, bool is_from_zero)
      : tiling_(tiling), homes_(circuit.homes) {
    int widest = 2;
    for (const Element& e : circuit.elements) widest = std::max(widest, count_of(e.target_mask));
    const int qubits = std::max(circuit.qubits, tiling.lane_bits + widest);
    tiling_.tile_bits = std::min(qubits, std::max(tiling.tile_bits, tiling.run_bits + widest));
    tiling_.run_bits = std::min(tiling.run_bits, qubits);
    schedule_.qubits = qubits;
    schedule_.tile_bits = tiling_.tile_bits;
    wire_at_.resize(qubits);
    std::iota(wire_at_.begin(), wire_at_.end(), 0);
    homes_.insert(homes_.end(), wire_at_.begin() + circuit.qubits, wire_at_.end());
    blank_ = is_from_zero ? bit(qubits) - bit(tiling.lane_bits) : 0;
  }

  void add(std::span<const Element> elements, const Element* measurement) {
    for (const Gate& gate : schedule_.gates.emplace_back(fused(elements))) {
      pending_.push_back(&gate);
    }
    do {
      add_pass();
    } while (!pending_.empty() || (measurement == nullptr && !is_all_home()));
    Pass& last = schedule_.passes.back();
    last.fills = true;
    blank_ = 0;
    last.measurement = measurement;
    if (measurement != nullptr) last.measured_bit = place_of(lowest_of(measurement->wires()));
  }

  Schedule finish() { return std::move(schedule_); }

 private:
  int place_of(int wire) const {
    return static_cast<int>(std::ranges::find(wire_at_, wire) - wire_at_.begin());
  }

  bool is_all_home() const {
    return std::ranges::all_of(wire_at_, [&](int wire) { return wire_at_[homes_[wire]] == wire; });
  }

  void add_pass() {
    Bits wires = 0;
    for (int place = 0; place < tiling_.run_bits; ++place) wires |= bit(wire_at_[place]);
    const std::vector<const Gate*> gates = take_gates(wires);
    Pass& pass = schedule_.passes.emplace_back();
    for (; wires != 0; wires &= wires - 1) pass.tile |= bit(place_of(lowest_of(wires)));
    fill_up(pass.tile);
    pass.blank = blank_;
    blank_ &= ~pass.tile;
    PassWriter writer(pass, wire_at_, tiling_.lane_bits);
    writer.write(gates);
    writer.send_home(homes_);
  }

  // Greedily: each gate that commutes with those left behind, and whose wires fit in with `wires`.
  std::vector<const Gate*> take_gates(Bits& wires) {
    std::vector<const Gate*> taken;
    std::vector<const Gate*> left;
    Bits left_targets = 0;
    Bits left_wires = 0;
    while (!pending_.empty() && std::ssize(taken) < kMostGatesInPass &&
           std::ssize(left) < kPatience && (wires & ~left_targets) != 0) {
      const Gate* gate = pending_.front();
      pending_.pop_front();
      const Bits wider = wires | mask_of(gate->matrix_wires);
      const bool commutes = ((gate->targets & left_wires) | (gate->wires & left_targets)) == 0;
      if (commutes && count_of(wider) <= tiling_.tile_bits) {
        wires = wider;
        taken.push_back(gate);
      } else {
        left_targets |= gate->targets;
        left_wires |= gate->wires;
        left.push_back(gate);
      }
    }
    pending_.insert(pending_.begin(), left.begin(), left.end());
    return taken;
  }

  // Spare room goes to the homes of the tile's wires, then to other strays, then to the low bits.
  void fill_up(Bits& tile) const {
    while (count_of(tile) < tiling_.tile_bits) {
      Bits homes = 0;
      Bits strays = 0;
      for (int place = 0; place < schedule_.qubits; ++place) {
        const int home = homes_[wire_at_[place]];
        if ((tile & bit(place)) != 0) homes |= bit(home);
        if (home != place) strays |= bit(place);
      }
      const Bits wanted = (homes & ~tile) != 0 ? homes : ((strays & ~tile) != 0 ? strays : ~tile);
      tile |= bit(lowest_of(wanted & ~tile));
    }
  }

  Tiling tiling_;
  std::vector<int> homes_;
  std::vector<int> wire_at_;
  Bits blank_;
  std::deque<const Gate*> pending_;
  Schedule schedule_{};
};

}  // namespace

Schedule scheduled(const Circuit& circuit, Tiling tiling, bool is_from_zero) {
  Scheduler scheduler(circuit, tiling, is_from_zero);
  auto first = circuit.elements.begin();
  for (auto element = first; element != circuit.elements.end(); ++element) {
    if (!element->is_measurement) continue;
    scheduler.add({first, element}, &*element);
    first = element + 1;
  }
  scheduler.add({first, circuit.elements.end()}, nullptr);
  return scheduler.finish();
}

}  // namespace quantumdyn::circuits
