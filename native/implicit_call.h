// The way to the implicit methods, which rest on SciPy's sparse LU and so live in Python.
//
// The package registers one function. quantumdyn/engines/implicit/service.py mirrors its argument.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace quantumdyn {

struct ImplicitCall {
  enum Operation : std::int64_t { kOpen, kClose, kAdvance, kReplay, kTangent, kAdjoint };

  Operation operation = kOpen;
  std::int64_t session = 0;  // `kOpen` sets it

  // For `kOpen`: real sparse matrices M_j on flat states, one after the other.
  std::int64_t dimension = 0;
  std::int64_t levels = 0;  // of a packed matrix, or zero for a vector
  std::int64_t matrices = 0;
  const std::int64_t* starts = nullptr;  // of each among the elements, and last their end
  const std::int32_t* rows = nullptr;
  const std::int32_t* columns = nullptr;
  const double* values = nullptr;

  // A step of length h under h·A(s) = Σ_j p_j(s) M_j, with s from 0 to 1.
  const double* powers = nullptr;            // of each p_j, from the constant term up
  const double* powers_of_change = nullptr;  // the like for the change of h·A, in `kTangent`
  const std::uint8_t* is_wanted = nullptr;   // whether `kAdjoint` is to find the slopes by M_j
  std::int64_t is_constant = 0;
  double h = 0;
  double horizon = 0;    // how long a constant A lasts, from the start of the step
  double allowance = 0;  // the error that may arise until then, relative to the state's norm
  // What the explicit methods would take for this step, have taken so far, and would for the rest.
  double seconds_of_step = 0;
  double seconds_so_far = 0;
  double seconds_left = 0;

  double* state = nullptr;
  double* other = nullptr;    // its shadow if it has one, its tangent, or its adjoint
  double* moments = nullptr;  // ∫ sᵏ ⟨λ|M_j y⟩ ds, laid out like the `powers`
  double* slopes = nullptr;   // ∫ p_j(s) λ_row y_column ds, laid out like the `values`
  // Shows the watch a state inside the step. It returns `FaintParts::smallest`, or -1 to stop.
  double (*look)(void* context, const double* state) = nullptr;
  void* context = nullptr;

  // The results. The methods give up where they prove slower than the explicit ones.
  double covered = 0;  // the share of the step
  double error = 0;
  double seconds_lost = 0;  // if they gave up. It is infinite if they can never serve.
  std::int64_t steps = 0;
  std::array<char, 256> message{};  // of an exception
};

using ImplicitService = void (*)(ImplicitCall*);
inline std::atomic<ImplicitService> implicit_service{nullptr};

}  // namespace quantumdyn
