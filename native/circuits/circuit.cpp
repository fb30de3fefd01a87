#include "circuit.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>

namespace quantumdyn::circuits {
namespace {

constexpr Index kDescriptionFormat = 1;
constexpr Index kMostQubits = 60;
constexpr Index kMostTargets = 20;
constexpr Index kMostItems = Index{1} << 40;

std::vector<std::vector<Test>> read_conditions(Description& description, Index records) {
  std::vector<std::vector<Test>> conditions(description.next(1, kMostItems));
  const Index depth = description.next(0, kMostItems);
  const Index width = description.next(1, kMostItems);
  for (auto& tests : conditions) {
    tests.resize(depth);
    for (Test& test : tests) {
      for (Index i = 0; i < width; ++i) {
        test.records.push_back(description.next(0, records));
        test.values.push_back(description.next(0, 1));
        test.answer = description.next(0, 1) != 0;
      }
    }
  }
  return conditions;
}

Element read_element(Description& description, const Circuit& circuit) {
  const Bits all = bit(circuit.qubits) - 1;
  Element element{};
  element.is_measurement = description.next(0, 1) != 0;
  element.is_inverse = description.next(0, 1) != 0;
  element.turns = description.next(0, 1) != 0;
  element.is_leaf = description.next(0, 1) != 0;
  element.projection = static_cast<int>(description.next(0, 2));
  element.matrix = description.next(0, kMostItems);
  element.angle = description.next(0, kMostItems);
  element.condition = description.next(0, std::ssize(circuit.conditions) - 1);
  element.record = description.next(0, circuit.records);
  element.otherwise = description.next(0, circuit.records);
  element.controls = description.next(0, all);
  element.values = description.next(0, all) & element.controls;
  const Index pool = std::ssize(circuit.target_pool);
  const Index first = description.next(0, pool);
  const Index count = description.next(0, std::min(kMostTargets, pool - first));
  element.targets = std::span(circuit.target_pool).subspan(first, count);
  for (const int target : element.targets) element.target_mask |= bit(target);
  require(count_of(element.wires()) == count + count_of(element.controls), "choice of wires");
  require(!element.is_measurement || count_of(element.wires()) == 1, "measurement");
  return element;
}

}  // namespace

void require(bool is_right, const char* what) {
  if (!is_right) throw std::invalid_argument(std::string("a circuit has a wrong ") + what);
}

Description::Description(std::span<const std::int32_t> words) : words_(words) {
  require(next(0, kMostItems) == kDescriptionFormat, "format. Install quantumdyn again");
  task_ = static_cast<Task>(next(0, static_cast<Index>(Task::kSample)));
  qubits_ = static_cast<int>(next(1, kMostQubits));
}

Index Description::next(Index least, Index most) {
  require(words_.size() >= 2, "length");
  Index number = 0;
  std::memcpy(&number, words_.data(), sizeof number);
  words_ = words_.subspan(2);
  require(least <= number && number <= most, "number");
  return number;
}

Circuit read_circuit(Description& description) {
  Circuit circuit{};
  circuit.qubits = description.qubits();
  const auto wire = [&] { return static_cast<int>(description.next(0, circuit.qubits - 1)); };
  Bits homes = 0;
  for (int i = 0; i < circuit.qubits; ++i) homes |= bit(circuit.homes.emplace_back(wire()));
  require(count_of(homes) == circuit.qubits, "final order");
  circuit.records = description.next(0, kMostItems);
  circuit.conditions = read_conditions(description, circuit.records);
  circuit.target_pool.resize(description.next(0, kMostItems));
  std::ranges::generate(circuit.target_pool, wire);
  circuit.elements.resize(description.next(0, kMostItems));
  for (Element& element : circuit.elements) {
    element = read_element(description, circuit);
    circuit.angles = std::max(circuit.angles, element.angle + 1);
    circuit.entries = std::max(circuit.entries, element.matrix + element.stride() * element.size());
  }
  return circuit;
}

Values::Values(const Circuit& circuit, const Buffer& angles, const Buffer& matrices,
               const Buffer& record, Index member)
    : circuit_(circuit), angles_(angles), matrices_(matrices), member_(member) {
  require(angles.size >= circuit.angles && matrices.size >= 2 * circuit.entries, "count of values");
  require(record.size == 3 * (circuit.records + 2), "record");
  for (Index i = 0; i < record.size; ++i) record_.push_back(record.get(member, i));
}

bool Values::holds(const Element& element) const {
  return std::ranges::all_of(circuit_.conditions[element.condition], [&](const Test& test) {
    const auto agree = [&](Index record, Index value) {
      return outcome(record) == static_cast<double>(value);
    };
    return std::ranges::equal(test.records, test.values, agree) == test.answer;
  });
}

Complex Values::stored(const Element& element, Index row, Index column) const {
  const Index place = 2 * (element.matrix + row * element.stride() + column);
  return {matrices_.get(member_, place), matrices_.get(member_, place + 1)};
}

void Values::write_matrix(const Element& element, Complex* matrix) const {
  const Index size = element.size();
  double diagonal = 0;
  double weight = record_[record_.size() - 3 + element.projection];
  if (!holds(element)) {
    diagonal = 1;
    weight = 0;
  } else if (element.turns) {
    diagonal = std::cos(angle(element));
    weight = std::sin(angle(element));
  }
  for (Index i = 0; i < size; ++i) {
    for (Index j = 0; j < size; ++j) {
      const Complex entry =
          element.is_inverse ? stored(element, j, i).conjugate() : stored(element, i, j);
      matrix[i * size + j] = entry * weight;
    }
    matrix[i * size + i].re += diagonal;
  }
}

void Values::decide(const Element& measurement, double zero, double one) {
  const bool is_made = holds(measurement);
  const double chance = is_made ? one / (zero + one) : 0;
  const bool is_one = record_[measurement.record] < chance;
  record_[circuit_.records + 1 + measurement.record] = chance;
  outcome(measurement.record) = is_made ? (is_one ? 1 : 0) : outcome(measurement.otherwise);
  // The projection keeps the norm.
  record_[record_.size() - 2] = is_one ? 0 : std::sqrt((zero + one) / zero);
  record_[record_.size() - 1] = is_one ? std::sqrt((zero + one) / one) : 0;
}

void Values::write_record(const Buffer& record) const {
  require(record.size == std::ssize(record_), "record");
  for (Index i = 0; i < record.size; ++i) record.set(member_, i, record_[i]);
}

}  // namespace quantumdyn::circuits
