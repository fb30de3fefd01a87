// What the gate kernels are given: a list of elements on a state vector, and their numbers.
//
// A wire is numbered by the bit of an amplitude's index that holds it at the start.
// quantumdyn/circuits/native/description.py writes the description that `read_circuit` reads.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "../problem.h"

namespace quantumdyn::circuits {

// A set of wires, or of the bits of an index.
using Bits = std::int64_t;

constexpr Bits bit(int place) { return Bits{1} << place; }
constexpr int count_of(Bits bits) { return __builtin_popcountll(bits); }
constexpr int lowest_of(Bits bits) { return __builtin_ctzll(bits); }

// As `Task` in description.py.
enum class Task : std::uint8_t { kForward, kBackward, kCount, kPauliSum, kMarginal, kSample };

// The 64-bit integers of a description, each checked as it is read.
class Description {
 public:
  explicit Description(std::span<const std::int32_t> words);
  Index next(Index least, Index most);
  Task task() const { return task_; }
  int qubits() const { return qubits_; }

 private:
  std::span<const std::int32_t> words_;
  Task task_;
  int qubits_;
};

void require(bool is_right, const char* what);

// A matrix on its targets, applied where the controls have their values. With no target it is a
// phase. A measurement has its wire as its one control.
struct Element {
  bool is_measurement;
  bool is_inverse;
  bool turns;      // it is cos(angle) + sin(angle) times the stored matrix
  bool is_leaf;    // the stored matrix is the user's, and so has a gradient
  int projection;  // 1 or 2 to take the last measurement's factor for the outcome 0 or 1
  Index matrix;    // the place of its first entry among the stored ones
  Index angle;
  Index condition;
  Index record;     // the one that a measurement writes
  Index otherwise;  // and the one that it copies if its condition fails
  Bits controls;
  Bits values;
  Bits target_mask;
  std::span<const int> targets;  // from the least significant bit of the matrix's index

  Index size() const { return bit(static_cast<int>(targets.size())); }
  // Small matrices are stored in the corner of one of 4 by 4.
  Index stride() const { return size() < 4 ? 4 : size(); }
  Bits wires() const { return target_mask | controls; }
};

// It passes if the records all have their values, or if `answer` is false, if they do not.
struct Test {
  std::vector<Index> records;
  std::vector<Index> values;
  bool answer;
};

struct Circuit {
  int qubits;
  std::vector<int> homes;  // the bit where each wire must end
  Index records;
  std::vector<std::vector<Test>> conditions;
  std::vector<int> target_pool;
  std::vector<Element> elements;
  Index angles = 0;   // how many the elements need
  Index entries = 0;  // of stored matrices, likewise
};

Circuit read_circuit(Description& description);

// One member's angles and matrices, and the course of its measurements.
class Values {
 public:
  // `record` has a draw, a chance and an outcome for each record, and then three factors.
  Values(const Circuit& circuit, const Buffer& angles, const Buffer& matrices, const Buffer& record,
         Index member);

  bool holds(const Element& element) const;
  // In row-major order.
  void write_matrix(const Element& element, Complex* matrix) const;
  // Draws the outcome of a measurement whose two outcomes have these weights.
  void decide(const Element& measurement, double zero, double one);
  void write_record(const Buffer& record) const;

  double angle(const Element& element) const { return angles_.get(member_, element.angle); }
  Complex stored(const Element& element, Index row, Index column) const;

 private:
  double& outcome(Index record) { return record_[2 * (circuit_.records + 1) + record]; }
  double outcome(Index record) const { return record_[2 * (circuit_.records + 1) + record]; }

  const Circuit& circuit_;
  Buffer angles_;
  Buffer matrices_;
  Index member_;
  std::vector<double> record_;
};

// Does the task of a description, for each member. Each instruction set has its own.
void perform(std::span<const std::int32_t> words, std::span<const Buffer> inputs,
             std::span<const Buffer> outputs, Monitor* monitor);

}  // namespace quantumdyn::circuits
