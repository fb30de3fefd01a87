// Where one column of one member is in time.
//
// Time is cut into segments at the save times and at the signals' edges. It is carried as a
// segment's start plus an offset, so that a late pulse stays sharp.
#pragma once

#include <algorithm>
#include <vector>

#include "problem.h"

namespace quantumdyn {

struct Cursor {
  Index member = 0;
  Index column = 0;
  double first_time = 0;
  double last_time = 0;

  double origin = 0;  // the start of the segment
  double target = 0;  // and its end
  double offset = 0;
  double last_edge = 0;           // or the first time
  double next_edge = 0;           // or the last time
  double end_of_bin = kInfinity;  // an edge of a trajectory's currents
  Index next_save = 0;
  Index segments = 0;
  std::vector<Index> pieces;  // for each set of edges, how many have been passed

  void start(const Problem& problem, Index own_member, Index own_column) {
    member = own_member;
    column = own_column;
    origin = target = last_edge = first_time = problem.times.at(member);
    next_edge = last_time = problem.times.at(member, problem.times.length - 1);
    end_of_bin = kInfinity;
    offset = 0;
    next_save = segments = 0;
    pieces.assign(problem.edge_sets.size(), 0);
  }

  double span() const { return last_time - first_time; }
  double elapsed() const { return (origin - first_time) + offset; }
  double left_in_segment() const { return (target - origin) - offset; }
  double left_in_all() const { return (last_time - origin) - offset; }

  // At the end of a segment, whether a state is yet to be saved there.
  bool is_at_a_save(const Problem& problem) const {
    return next_save < problem.times.length && problem.times.at(member, next_save) <= target;
  }

  // Returns whether it has passed an edge.
  bool enter_next_segment(const Problem& problem) {
    origin = target;
    offset = 0;
    ++segments;
    next_edge = std::min(last_time, end_of_bin);
    bool has_passed = false;
    for (std::size_t set = 0; set < pieces.size(); ++set) {
      const Array& edges = problem.edge_sets[set];
      Index& piece = pieces[set];
      for (; piece < edges.length && edges.at(member, piece) <= origin; ++piece) has_passed = true;
      if (piece < edges.length) next_edge = std::min(next_edge, edges.at(member, piece));
    }
    if (has_passed) last_edge = origin;
    target = std::min(next_edge, problem.times.at(member, next_save));
    return has_passed;
  }
};

}  // namespace quantumdyn
