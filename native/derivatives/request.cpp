// Read the request for a derivative, and check it against the buffers.
#include <stdexcept>

#include "variation.h"

namespace quantumdyn {
namespace {

void require(bool holds) {
  if (!holds) throw std::invalid_argument("the request for a derivative does not fit its buffers");
}

}  // namespace

void differentiate(std::span<const std::int32_t> description, std::span<const std::int32_t> request,
                   std::span<const Buffer> operands, std::span<const Buffer> results) {
  require(request.size() >= 3 && request[2] >= 0 && request[2] + Index{2} <= std::ssize(operands));
  Variation variation;
  variation.is_reverse = request[0] != 0;
  variation.is_unitary = request[1] != 0;
  const auto inputs = operands.first(request[2]);
  const auto moving = request.subspan(3);
  const Buffer& final = operands[inputs.size()];
  const Buffer& error = operands[inputs.size() + 1];
  const auto given = operands.subspan(inputs.size() + 2);
  const auto changes = variation.is_reverse ? results : given;
  Problem problem = decode(description, inputs, variation.is_reverse ? given : results);

  const auto fits = [&](const Buffer& buffer, Index size, bool may_be_shared) {
    return buffer.type != Type::kInteger && buffer.size == size &&
           (buffer.members == problem.members || (may_be_shared && buffer.members == 1));
  };
  require(problem.trajectories.kind == Trajectories::kNone);
  if (problem.members == 0) return;
  require(fits(error, 1, true) && (!variation.is_unitary || fits(final, problem.final.size, true)));
  require(changes.size() == moving.size() && !(variation.is_unitary && problem.is_matrix));
  variation.final = as_array(final);
  variation.error = as_array(error);
  variation.changes.assign(changes.begin(), changes.end());
  variation.slots.assign(inputs.size(), -1);
  for (int slot = 0; const int input : moving) {
    require(input >= 0 && input < std::ssize(inputs));
    require(fits(changes[slot], inputs[input].size, !variation.is_reverse));
    variation.slots[input] = slot++;
  }
  differentiate(std::move(problem), variation);
}

}  // namespace quantumdyn
