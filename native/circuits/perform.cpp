// The tasks of the gate kernels, with their buffers. quantumdyn/circuits/native/calls.py sets them.
#include <algorithm>
#include <array>
#include <vector>

#include "counts.h"
#include "passes.h"
#include "readout.h"

namespace quantumdyn::circuits {
namespace {

using Buffers = std::span<const Buffer>;

template <class Real>
Real* part_of(const Buffer& buffer, Index member, Index size) {
  require(buffer.size == size, "size of a buffer");
  require(buffer.type == (sizeof(Real) == 8 ? Type::kDouble : Type::kSingle), "precision");
  return static_cast<Real*>(buffer.data) + (buffer.members == 1 ? 0 : member * size);
}

// A state that is too small to fill vectors is worked on in a copy, with further qubits in 0.
template <class Real>
class Register {
 public:
  // Without a `source`, all qubits start in 0.
  Register(const Real* source, Real* target, Index size, int qubits)
      : output_(target), size_(size), state_{source, target} {
    if (size < bit(qubits + 1)) {
      padded_.resize(bit(qubits + 1));
      if (source != nullptr) std::copy_n(source, size, padded_.data());
      state_ = {padded_.data(), padded_.data()};
    }
    if (source == nullptr) {
      Amplitudes<Real>{{1}, {}}.write(state_.target);
      state_.source = state_.target;
    }
  }

  // Only the first pass reads the caller's array.
  State<Real> for_a_pass() { return std::exchange(state_, {state_.target, state_.target}); }
  const Real* reals() const { return state_.target; }

  void finish() const {
    if (!padded_.empty()) std::copy_n(padded_.data(), size_, output_);
  }

 private:
  Real* output_;
  Index size_;
  State<Real> state_;
  std::vector<Real> padded_;
};

// Threads take whole members if there are enough of them, and otherwise share each one's tiles.
template <class F>
void for_each_member(const Schedule& schedule, Index members, F f) {
  if (schedule.qubits == schedule.tile_bits || members >= Index{4} * thread_count()) {
    return in_parallel(members, [&](int, Index member) { f(member); });
  }
  for (Index member = 0; member < members; ++member) f(member);
}

// Inputs: angles, matrices, the record, and the first state or nothing. Outputs: state and record.
template <class Real>
void run_forward(const Circuit& circuit, Buffers inputs, Buffers outputs, Monitor* monitor) {
  const bool is_from_zero = inputs[3].size == 0;
  const Schedule schedule = scheduled(circuit, tiling_for<Real>(1), is_from_zero);
  const Index size = bit(circuit.qubits + 1);
  // A batch of kets under the same gates shares their matrices.
  const Values first(circuit, inputs[0], inputs[1], inputs[2], 0);
  std::vector<PassRunner<Real>> shared;
  if (outputs[0].members > 1 && inputs[0].members * inputs[1].members == 1 &&
      circuit.records == 0) {
    for (const Pass& pass : schedule.passes) shared.emplace_back(schedule, pass, first, monitor);
  }
  for_each_member(schedule, outputs[0].members, [&](Index member) {
    Values values(circuit, inputs[0], inputs[1], inputs[2], member);
    Register<Real> state(is_from_zero ? nullptr : part_of<Real>(inputs[3], member, size),
                         part_of<Real>(outputs[0], member, size), size, schedule.qubits);
    Index done = 0;
    for (const Pass& pass : schedule.passes) {
      if (shared.empty()) {
        PassRunner<Real>(schedule, pass, values, monitor).forward(state.for_a_pass());
      } else {
        shared[done].forward(state.for_a_pass());
      }
      ++done;
      if (monitor != nullptr) monitor->progress = 1'000'000 * done / std::ssize(schedule.passes);
      if (pass.measurement == nullptr) continue;
      std::array<double, 2> weights{};
      const std::span reals(state.reals(), bit(schedule.qubits + 1));
      write_marginal(reals, {pass.measured_bit}, weights.data());
      values.decide(*pass.measurement, weights[0], weights[1]);
    }
    state.finish();
    values.write_record(outputs[1]);
  });
}

// Inputs: angles, matrices, the record, the last state, its cotangent, and whether the run began
// with all zeros. Outputs: the gradients by angles and matrices, and the first state and its
// cotangent, which after a start from all zeros are not valid.
template <class Real>
void run_backward(const Circuit& circuit, Buffers inputs, Buffers outputs) {
  require(circuit.records == 0 && inputs[5].size == 1, "request for a gradient");
  require(outputs[0].size == inputs[0].size && outputs[1].size == inputs[1].size, "gradient");
  const Schedule schedule = scheduled(circuit, tiling_for<Real>(2), inputs[5].get(0, 0) != 0);
  const Index size = bit(circuit.qubits + 1);
  for_each_member(schedule, outputs[0].members, [&](Index member) {
    const Values values(circuit, inputs[0], inputs[1], inputs[2], member);
    const auto held = [&](int input, int output) {
      return Register<Real>(part_of<Real>(inputs[input], member, size),
                            part_of<Real>(outputs[output], member, size), size, schedule.qubits);
    };
    Register<Real> state = held(3, 2);
    Register<Real> cotangent = held(4, 3);
    Gradient gradient{std::vector<double>(outputs[0].size),
                      std::vector<Complex>(outputs[1].size / 2)};
    for (auto pass = schedule.passes.rbegin(); pass != schedule.passes.rend(); ++pass) {
      PassRunner<Real>(schedule, *pass, values, nullptr)
          .backward(state.for_a_pass(), cotangent.for_a_pass(), gradient);
    }
    state.finish();
    cotangent.finish();
    for (Index i = 0; i < outputs[0].size; ++i) outputs[0].set(member, i, gradient.angles[i]);
    for (Index i = 0; i < std::ssize(gradient.entries); ++i) {
      outputs[1].set(member, 2 * i, gradient.entries[i].re);
      outputs[1].set(member, 2 * i + 1, gradient.entries[i].im);
    }
  });
}

// Input: whether the run begins with all zeros, in the run's precision. Output: the counts.
template <class Real>
void count_work(const Circuit& circuit, Buffers inputs, Buffers outputs) {
  const Tiling tiling = tiling_for<Real>(1);
  const bool is_from_zero = *part_of<Real>(inputs[0], 0, 1) != 0;
  std::ranges::copy(counted(scheduled(circuit, tiling, is_from_zero), tiling.lane_bits),
                    part_of<double>(outputs[0], 0, kKernels));
}

// Inputs: the state, and the weights of the strings that are described. Output: their sum.
template <class Real>
void read_pauli_sum(Description& description, std::span<const Real> reals, Buffers inputs,
                    Buffers outputs) {
  std::vector<PauliString> strings;
  for (Index i = 0; i < inputs[1].size; ++i) {
    const Bits flips = description.next(0, std::ssize(reals) - 1);
    strings.push_back({flips, description.next(0, std::ssize(reals) - 1), inputs[1].get(0, i)});
  }
  std::array<Real, kLanes> padded{};
  if (reals.size() < padded.size()) {
    std::ranges::copy(reals, padded.begin());
    reals = padded;
  }
  *part_of<double>(outputs[0], 0, 1) = pauli_sum(reals, strings);
}

// Input: the state. Output: the probabilities of the bits that are described.
template <class Real>
void read_marginal(Description& description, std::span<const Real> reals, Buffers outputs) {
  std::vector<int> places(description.next(0, description.qubits()));
  Bits kept = 0;
  for (int& place : places) {
    place = static_cast<int>(description.next(0, description.qubits() - 1));
    kept |= bit(place);
  }
  require(count_of(kept) == std::ssize(places), "marginal");
  write_marginal(reals, places, part_of<double>(outputs[0], 0, bit(count_of(kept))));
}

// Inputs: the state, and a row of uniform numbers for each shot. Output: each shot's index.
template <class Real>
void read_samples(int qubits, std::span<const Real> reals, Buffers inputs, Buffers outputs) {
  const Sampler<Real> sampler(reals, qubits);
  const Index shots = outputs[0].size;
  const double* draws = part_of<double>(inputs[1], 0, shots * sampler.levels());
  auto* indices = part_of<double>(outputs[0], 0, shots);
  const Index shares = shares_for(shots / 64);
  in_parallel(shares, [&](int, Index share) {
    for (Index shot = shots * share / shares; shot < shots * (share + 1) / shares; ++shot) {
      indices[shot] = static_cast<double>(sampler.drawn(draws + shot * sampler.levels()));
    }
  });
}

template <class Real>
void perform_in(Description& description, Buffers inputs, Buffers outputs, Monitor* monitor) {
  const auto state = [&] {
    const Index size = bit(description.qubits() + 1);
    return std::span<const Real>(part_of<Real>(inputs[0], 0, size), size);
  };
  switch (description.task()) {
    case Task::kForward:
      return run_forward<Real>(read_circuit(description), inputs, outputs, monitor);
    case Task::kBackward: return run_backward<Real>(read_circuit(description), inputs, outputs);
    case Task::kCount: return count_work<Real>(read_circuit(description), inputs, outputs);
    case Task::kPauliSum: return read_pauli_sum(description, state(), inputs, outputs);
    case Task::kMarginal: return read_marginal(description, state(), outputs);
    case Task::kSample: return read_samples(description.qubits(), state(), inputs, outputs);
  }
}

}  // namespace

void perform(std::span<const std::int32_t> words, Buffers inputs, Buffers outputs,
             Monitor* monitor) {
  // For each task, the numbers of inputs and outputs, and the input that tells the precision.
  struct Signature {
    std::size_t inputs;
    std::size_t outputs;
    std::size_t state;
  };
  constexpr std::array<Signature, 6> kSignatures{
      {{4, 2, 3}, {6, 4, 3}, {1, 1, 0}, {2, 1, 0}, {1, 1, 0}, {2, 1, 0}}};
  Description description(words);
  const Signature signature = kSignatures[static_cast<int>(description.task())];
  require(inputs.size() == signature.inputs && outputs.size() == signature.outputs, "signature");
  if (outputs[0].members == 0) return;
  if (inputs[signature.state].type == Type::kSingle) {
    perform_in<float>(description, inputs, outputs, monitor);
  } else {
    perform_in<double>(description, inputs, outputs, monitor);
  }
}

}  // namespace quantumdyn::circuits
