// Read a problem's description, and check every size and index in it against the buffers.
#include "problem.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace quantumdyn {
namespace {

// It changes with the layout of a description, so that a stale build is refused.
constexpr Index kFormat = 2;
constexpr Index kLargest = std::numeric_limits<std::int32_t>::max();
// Those that every problem has. One more follows for each observable, and then those of
// trajectories.
constexpr std::size_t kCommonOutputs = 7;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("the description has a wrong ") + what);
}

Index product(Index a, Index b) {
  Index result = 0;
  require(!__builtin_mul_overflow(a, b, &result), "size");
  return result;
}

class Reader {
 public:
  Reader(std::span<const std::int32_t> words, std::span<const Buffer> inputs,
         std::span<const Buffer> outputs)
      : words_(words), inputs_(inputs), outputs_(outputs) {}

  Problem read() {
    require(integer(0, kLargest, "format") == kFormat, "format. Install quantumdyn again");
    require(outputs_.size() >= kCommonOutputs, "number of outputs");
    Problem& p = problem_;
    p.members = outputs_[0].members;
    p.is_matrix = flag();
    p.levels = integer(1, kLargest, "number of levels");
    p.columns = integer(1, kLargest, "number of columns");
    p.gauges = integer(0, kLargest, "number of gauges");
    p.contracts = flag();
    p.rounds_time = flag();
    p.rounds_edges = flag();
    p.has_single_inputs = flag();
    p.has_single_timing = flag();
    p.arrays = list([&] { return new_array(); });

    const Index numbers = product(p.elements(), p.columns);
    p.trajectories.kind = static_cast<Trajectories::Kind>(
        integer(0, Trajectories::kGivenCurrents, "kind of trajectory"));
    p.starts = has_trajectories() ? integer(1, kLargest, "number of initial states") : p.columns;
    p.initial = complex_array(product(p.elements(), p.starts));
    p.times = array();
    require(p.times.length > 0, "number of times");
    for (Array* scalar : {&p.tol, &p.share_of_tol, &p.max_steps, &p.initial_error, &p.input_status,
                          &p.gauge_limit}) {
      *scalar = array_or_zeros(1);
    }
    p.gauge_weights = array_or_zeros(product(p.levels, p.gauges));
    p.column_weights = array_or_zeros(p.columns);

    p.edge_sets = list([&] { return array(); });
    read_program();
    p.drives = list([&] { return Drive{node(), flag(), terms(p.elements())}; });
    p.observables = list([&] { return Observable{flag(), flag(), terms(p.levels), {}}; });
    if (has_trajectories()) read_trajectories();
    require(currents_named_ <= p.trajectories.currents(), "current");
    require(!p.drives.empty() && words_.empty(), "length");
    read_outputs(product(2, numbers));
    return std::move(problem_);
  }

 private:
  Index integer(Index least, Index most, const char* what) {
    require(!words_.empty(), "length");
    const Index value = words_.front();
    words_ = words_.subspan(1);
    require(least <= value && value <= most, what);
    return value;
  }

  int index(Index count, const char* what) { return static_cast<int>(integer(0, count - 1, what)); }
  bool flag() { return integer(0, 1, "flag") == 1; }
  Index count() { return integer(0, std::ssize(words_), "count"); }
  int node() { return index(std::ssize(problem_.program.nodes), "node"); }

  template <class ReadOne>
  auto list(ReadOne read_one) -> std::vector<decltype(read_one())> {
    std::vector<decltype(read_one())> items;
    for (Index left = count(); left > 0; --left) items.push_back(read_one());
    return items;
  }

  std::span<const std::int32_t> indices(Index length, Index below) {
    require(length <= std::ssize(words_), "length");
    const auto found = words_.first(length);
    words_ = words_.subspan(length);
    require(std::ranges::all_of(found, [&](Index i) { return 0 <= i && i < below; }), "index");
    return found;
  }

  Array new_array() {
    Array array;
    array.buffer = index(std::ssize(inputs_), "buffer");
    const Buffer& buffer = inputs_[array.buffer];
    require(buffer.members == 1 || buffer.members == problem_.members, "number of members");
    require(buffer.type != Type::kInteger, "type");
    const Index start = array.start = integer(0, buffer.size, "start of an array");
    array.length = integer(1, kLargest, "length of an array");
    array.stride = integer(1, 2, "stride");
    require(start + (array.length - 1) * array.stride < buffer.size, "length of an array");
    array.member_stride = buffer.members == 1 ? 0 : buffer.size;
    array.is_single = buffer.type == Type::kSingle;
    array.data = static_cast<const char*>(buffer.data) + start * (array.is_single ? 4 : 8);
    array.status_if_not_finite = index(kLargest, "status");
    return array;
  }

  Array array() { return problem_.arrays[index(std::ssize(problem_.arrays), "array")]; }

  Array array_or_zeros(Index length) {
    const Index number = integer(-1, std::ssize(problem_.arrays) - 1, "array");
    if (number < 0) return {};
    require(problem_.arrays[number].length == length, "length of an array");
    return problem_.arrays[number];
  }

  ComplexArray complex_array(Index length) {
    return {array_or_zeros(length), array_or_zeros(length), flag() ? -1.0 : 1.0};
  }

  void read_program() {
    Program& program = problem_.program;
    for (Index left = count(); left > 0; --left) program.nodes.push_back(new_node());
    program.time_scale = node();
    program.clock_offset = node();
    program.surveyed = list([&] { return node(); });
  }

  Node new_node() {
    using enum Operation;
    Node result;
    const Operation operation = result.operation =
        static_cast<Operation>(integer(0, static_cast<Index>(kSelect), "operation"));
    if (operation == kStart) result.pace = Pace::kEachStep;
    if (operation == kOffset || operation == kClock) result.pace = Pace::kEachSample;
    for (int i = 0; i < operand_count(operation); ++i) {
      result.operands[i] = node();
      result.pace = std::max(result.pace, problem_.program.nodes[result.operands[i]].pace);
    }
    if (operation == kPiece) result.table = index(std::ssize(problem_.edge_sets), "set of edges");
    if (operation == kCurrent) {
      result.table = index(kLargest, "current");
      currents_named_ = std::max<Index>(currents_named_, result.table + 1);
    }
    if (operation == kNumber || operation == kLookUp) {
      result.table = index(std::ssize(problem_.arrays), "array");
    }
    if (operation == kNumber) result.integer = index(problem_.arrays[result.table].length, "index");
    if (operation == kIntegerPower) {
      result.integer = static_cast<int>(integer(1 - kLargest, kLargest, "exponent"));
    }
    return result;
  }

  std::vector<Term> terms(Index size) {
    return list([&] {
      Index covered = 1;
      const auto factor = [&] {
        Factor result;
        result.before = integer(1, size, "place of a factor");
        result.levels = integer(1, size, "size of a factor");
        require(result.before % covered == 0, "place of a factor");
        covered = result.before * result.levels;
        require(size % covered == 0, "size of a factor");
        const Index length = count();
        result.rows = indices(length, result.levels);
        result.columns = indices(length, result.levels);
        result.values = complex_array(length);
        return result;
      };
      Term term{list([&] { return complex_array(1); }), list(factor)};
      require(term.factors.size() <= 64, "number of factors");
      return term;
    });
  }

  bool has_trajectories() const { return problem_.trajectories.kind != Trajectories::kNone; }
  Index bins() const {
    return product(problem_.times.length - 1, problem_.trajectories.bins_in_interval);
  }

  void read_trajectories() {
    const Problem& p = problem_;
    Trajectories& own = problem_.trajectories;
    const Index size = own.kind == Trajectories::kJumps ? p.elements() : p.levels;
    own.channels = list([&] {
      return Channel{node(), flag(), list([&] { return Drive{node(), false, terms(size)}; })};
    });
    own.seed = array_or_zeros(4);
    own.start_shares = array_or_zeros(p.starts);
    own.max_jumps = integer(0, kLargest, "number of jumps");
    own.bins_in_interval = integer(1, kLargest, "number of bins");
    own.twins = integer(0, kLargest, "number of twins");
    own.given_currents = array_or_zeros(product(bins(), own.currents()));
    own.tol_of_twin = array_or_zeros(1);
    // A filter carries a bound on its error where a motion with gain has its shadow.
    const bool is_filter = own.kind == Trajectories::kGivenCurrents;
    require(p.contracts != is_filter && (p.is_matrix || !is_filter), "kind of trajectory");
    require(own.kind != Trajectories::kDrawnCurrents || own.bins_in_interval % 2 == 0,
            "number of bins");
  }

  template <class Output>
  void read_outputs_of_trajectories(const Output& output) {
    const Problem& p = problem_;
    Trajectories& own = problem_.trajectories;
    const auto for_each_column = [&](Index size, bool is_integer = false) {
      return output(product(p.columns, size), is_integer);
    };
    if (own.kind == Trajectories::kJumps) {
      own.jump_times = for_each_column(own.max_jumps);
      own.jump_channels = for_each_column(own.max_jumps, true);
      own.jump_counts = for_each_column(1, true);
      own.drawn_starts = for_each_column(1, true);
      own.looks = for_each_column((Trajectories::kLooks + 1) * p.gauges);
      own.kicks = for_each_column(std::ssize(p.observables));
      own.tallies = output(product(2 * p.times.length, std::ssize(own.channels)));
      return;
    }
    const bool are_drawn = own.kind == Trajectories::kDrawnCurrents;
    own.drawn_currents = for_each_column(are_drawn ? product(bins(), own.currents()) : 0);
    own.bin_readings = for_each_column(product(bins(), p.gauges));
    own.at_saves = for_each_column(p.times.length);
  }

  void read_outputs(Index numbers) {
    Problem& p = problem_;
    auto next = outputs_.begin();
    const auto output = [&](Index size, bool is_integer = false) {
      require(next != outputs_.end(), "number of outputs");
      require(next->members == p.members && next->size == size, "size of an output");
      require((next->type == Type::kInteger) == is_integer, "type of an output");
      return *next++;
    };
    p.final = output(numbers);
    p.states = output(next->size == 0 ? 0 : product(numbers, p.times.length));
    p.error = output(1);
    p.status = output(1, true);
    p.steps = output(1, true);
    p.rejected = output(1, true);
    p.readings = output(p.gauges);
    for (Observable& observable : p.observables) {
      observable.values = output(product(p.times.length * p.columns, observable.is_real ? 1 : 2));
    }
    if (has_trajectories()) read_outputs_of_trajectories(output);
    require(next == outputs_.end(), "number of outputs");
  }

  std::span<const std::int32_t> words_;
  std::span<const Buffer> inputs_;
  std::span<const Buffer> outputs_;
  Problem problem_;
  Index currents_named_ = 0;
};

}  // namespace

Problem decode(std::span<const std::int32_t> description, std::span<const Buffer> inputs,
               std::span<const Buffer> outputs) {
  return Reader(description, inputs, outputs).read();
}

}  // namespace quantumdyn
