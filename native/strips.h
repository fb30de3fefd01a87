// Where the operators of a trajectory have elements, laid out so that acting needs few loads.
//
// The state is seen as complex numbers, whose two parts share each element of an operator. For a
// packed matrix Y they are Y_ji + i Y_ij = (1 + i) ρ_ij, and only those with i <= j are worked out.
//
// A *block* is a few neighbouring numbers of the result, which stay in registers. A *strip* adds
// one product to each of them. Along a diagonal of an operator its sources are neighbours too, so
// it needs only one index (as in the DIA format). Other strips list their sources (as in ELLPACK).
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include "kronecker.h"
#include "simd.h"

namespace quantumdyn {

// Whether a drive's signal changes within a step.
inline bool varies(const Problem& problem, const Drive& drive) {
  return problem.program.nodes[drive.node].pace == Pace::kEachSample;
}

// It is the same for every member, and is worked out once for all threads.
class Strips {
 public:
  // The widest block whose sums fit the registers. The end of a row takes halves of it.
  static constexpr int kWidest = kLanes == 8 ? 8 : 6;

  // Places and drives have 16 bits.
  static bool can_index(const Problem& problem) {
    static_assert(4096 * kLanes <= 65536);
    return problem.dimension() <= 4096 && problem.drives.size() <= 65536;
  }

  // Where the two parts of a complex number lie in the flat states of all lanes, in doubles.
  struct Place {
    std::uint16_t re;
    std::uint16_t im;
  };
  enum class Shape : std::uint8_t {
    kUniform,    // neighbouring sources with one value, as for an operator on the left of ρ
    kBanded,     // neighbouring sources with a value each
    kScattered,  // a source and a value each
  };
  enum class Values : std::uint8_t { kReal, kImaginary, kComplex };
  static constexpr int kind(Shape shape, Values values) {
    return 3 * static_cast<int>(shape) + static_cast<int>(values);
  }

  struct Block {
    Place place;
    std::uint16_t width;
    std::uint16_t sections;
  };
  // Strips of one kind.
  struct Section {
    int kind;
    int strips;
  };
  // The two parts of its values may belong to different drives, if those act on the same state.
  struct Strip {
    Place source;
    std::uint16_t drive_of_re;
    std::uint16_t drive_of_im;
  };
  // One part of a complex element of a drive's operator.
  struct Element {
    int block;
    int drive;
    bool is_imaginary;
    int row;
    int column;
    double value = 0;       // in `elements`, that of the terms which all members share
    bool is_shared = true;  // whether there are no others
    int slot = 0;           // where its value is

    auto key() const { return std::tuple(block, drive, is_imaginary, column - row, row); }
    bool operator<(const Element& other) const { return key() < other.key(); }
  };

  // An action reads each of these from the front to the back, and so the slots of the values.
  std::vector<Block> blocks;
  std::vector<Section> sections;
  std::vector<Strip> strips;
  std::vector<Place> scattered_sources;

  std::vector<Element> elements;

  explicit Strips(const Problem& problem)
      : problem_(problem), block_of_row_(problem.elements(), -1) {
    cut_into_blocks();
    list_elements();
    auto next = elements.begin();
    for (int block = 0; block < std::ssize(blocks); ++block) {
      const auto first = next;
      while (next != elements.end() && next->block == block) ++next;
      lay_out(block, {first, next});
    }
    for_each_own_element(0, [&](const Element& element) {
      own_slots_.push_back(std::lower_bound(elements.begin(), elements.end(), element)->slot);
    });
  }

  // Whether every member has the same values.
  bool are_shared() const { return own_slots_.empty(); }

  // That in each slot. One that only fills up its strip is zero.
  std::vector<double> values_of(Index member) const {
    std::vector<double> values(slots_);
    for (const Element& element : elements) values[element.slot] = element.value;
    const int* slot = own_slots_.data();
    for_each_own_element(member, [&](const Element& x) { values[*slot++] += x.value; });
    return values;
  }

 private:
  // A strip in the making: for each part of its values, the element of each number in the block.
  struct Draft {
    Shape shape;
    int first_column;
    std::array<int, 2> drives{-1, -1};
    std::array<std::array<Element*, kWidest>, 2> parts{};

    Values values() const {
      if (drives[1] < 0) return Values::kReal;
      return drives[0] < 0 ? Values::kImaginary : Values::kComplex;
    }
    int kind() const { return Strips::kind(shape, values()); }
  };

  Place place_of(Index element) const {
    const Index n = problem_.levels;
    const Index re = problem_.is_matrix ? element % n * n + element / n : 2 * element;
    const Index im = problem_.is_matrix ? element : 2 * element + 1;
    return {static_cast<std::uint16_t>(re * kLanes), static_cast<std::uint16_t>(im * kLanes)};
  }

  void cut_into_blocks() {
    const Index n = problem_.levels;
    for (Index i = 0; i < (problem_.is_matrix ? n : 1); ++i) {
      std::uint16_t width = kWidest;
      for (Index j = i; j < n; j += width) {
        while (j + width > n) width /= 2;
        std::fill_n(&block_of_row_[i * n + j], width, static_cast<int>(blocks.size()));
        first_rows_.push_back(static_cast<int>(i * n + j));
        blocks.push_back({place_of(i * n + j), width, 0});
      }
    }
  }

  // Those of the terms that all members share, or else of the others.
  template <class Visit>
  void for_each_element(Index member, bool shared, const Visit& visit) const {
    for (int drive = 0; drive < std::ssize(problem_.drives); ++drive) {
      for (const Term& term : problem_.drives[drive].terms) {
        if (is_shared(term) != shared) continue;
        const Parts parts(term);
        const auto visit_run = [&](Index first_row, Index first_column, Complex value,
                                   Index length) {
          for (Index i = 0; i < length; ++i) {
            const auto row = static_cast<int>(first_row + i);
            const auto column = static_cast<int>(first_column + i);
            const int block = block_of_row_[row];
            if (block < 0) continue;
            if (parts.re) visit(Element{block, drive, false, row, column, value.re});
            if (parts.im) visit(Element{block, drive, true, row, column, value.im});
          }
        };
        for_each_run(term.factors, 1, problem_.elements(), member, coefficient_of(term, member),
                     visit_run);
      }
    }
  }

  template <class Visit>
  void for_each_own_element(Index member, const Visit& visit) const {
    for_each_element(member, false, visit);
  }

  // Sorted, and each only once.
  void list_elements() {
    std::vector<Element> all;
    for_each_element(0, true, [&](const Element& x) { all.push_back(x); });
    for_each_own_element(0, [&](const Element& x) {
      all.push_back({x.block, x.drive, x.is_imaginary, x.row, x.column, 0, false});
    });
    // A vector's energies will be shifted, so a drive that has some needs a slot for each.
    std::vector<bool> has_energies(problem_.drives.size());
    for (const Element& x : all) {
      if (!problem_.is_matrix && x.is_imaginary && x.row == x.column) has_energies[x.drive] = true;
    }
    for (int drive = 0; drive < std::ssize(has_energies); ++drive) {
      for (int row = 0; has_energies[drive] && row < problem_.levels; ++row) {
        all.push_back({block_of_row_[row], drive, true, row, row});
      }
    }
    std::stable_sort(all.begin(), all.end());
    for (const Element& element : all) {
      if (elements.empty() || elements.back() < element) {
        elements.push_back(element);
      } else {
        elements.back().value += element.value;
        elements.back().is_shared &= element.is_shared;
      }
    }
  }

  void lay_out(int block, std::span<Element> own) {
    std::vector<Draft> drafts;
    for (auto next = own.begin(); next != own.end();) {
      const auto first = next;
      next = std::find_if(first, own.end(), [&](const Element& x) {
        return x.drive != first->drive || x.is_imaginary != first->is_imaginary ||
               x.column - x.row != first->column - first->row;
      });
      add_diagonal(block, {first, next}, drafts);
    }
    std::ranges::stable_sort(drafts, {}, &Draft::kind);
    for (const Draft& draft : drafts) write(blocks[block], draft);
  }

  // The elements that one part of a drive has on one diagonal, within a block.
  void add_diagonal(int block, std::span<Element> diagonal, std::vector<Draft>& drafts) const {
    const Element& first = diagonal.front();
    const int width = blocks[block].width;
    const int part = first.is_imaginary ? 1 : 0;
    const int first_column = first_rows_[block] + first.column - first.row;
    const bool is_inside =
        first_column >= 0 && first_column % problem_.levels + width <= problem_.levels;
    const auto find_or_add = [&](Shape shape, auto fits) -> Draft& {
      const auto found = std::ranges::find_if(drafts, fits);
      Draft& draft = found != drafts.end()
                         ? *found
                         : drafts.emplace_back(Draft{shape, is_inside ? first_column : 0});
      draft.drives[part] = first.drive;
      return draft;
    };

    if (!is_inside || 2 * std::ssize(diagonal) <= width) {
      for (Element& element : diagonal) {
        const int i = element.row - first_rows_[block];
        find_or_add(Shape::kScattered, [&](const Draft& x) {
          return x.shape == Shape::kScattered && x.drives[part] == first.drive &&
                 x.parts[part][i] == nullptr;
        }).parts[part][i] = &element;
      }
      return;
    }
    const auto is_like_the_first = [&](const Element& x) {
      return x.is_shared && x.value == first.value;
    };
    const bool is_uniform = first.row != first.column && std::ssize(diagonal) == width &&
                            std::ranges::all_of(diagonal, is_like_the_first);
    Draft& draft = find_or_add(Shape::kUniform, [&](const Draft& x) {
      return x.shape != Shape::kScattered && x.first_column == first_column && x.drives[part] < 0 &&
             act_on_the_same_state(x.drives[1 - part], first.drive);
    });
    if (!is_uniform) draft.shape = Shape::kBanded;
    for (Element& element : diagonal)
      draft.parts[part][element.row - first_rows_[block]] = &element;
  }

  // A drive that varies acts on a mixture of the earlier terms of a series, and others on the
  // latest.
  bool act_on_the_same_state(int a, int b) const {
    return a == b ||
           !(varies(problem_, problem_.drives[a]) || varies(problem_, problem_.drives[b]));
  }

  void write(Block& block, const Draft& draft) {
    if (block.sections == 0 || sections.back().kind != draft.kind()) {
      sections.push_back({draft.kind(), 0});
      ++block.sections;
    }
    ++sections.back().strips;
    const auto drive_of = [&](int part) {
      return static_cast<std::uint16_t>(draft.drives[draft.drives[part] < 0 ? 1 - part : part]);
    };
    strips.push_back({place_of(draft.first_column), drive_of(0), drive_of(1)});

    const int parts = draft.values() == Values::kComplex ? 2 : 1;
    const int step = draft.shape == Shape::kUniform ? 0 : parts;
    for (int i = 0; i < block.width; ++i) {
      int column = 0;
      for (int part = 0; part < 2; ++part) {
        Element* element = draft.parts[part][i];
        if (element == nullptr) continue;
        element->slot = slots_ + i * step + part % parts;
        column = element->column;
      }
      if (draft.shape == Shape::kScattered) scattered_sources.push_back(place_of(column));
    }
    slots_ += (block.width - 1) * step + parts;
  }

  const Problem& problem_;
  std::vector<int> block_of_row_;  // -1 below the diagonal of a matrix
  std::vector<int> first_rows_;    // of each block
  std::vector<int> own_slots_;     // for each element that `for_each_own_element` visits
  int slots_ = 0;
};

}  // namespace quantumdyn
