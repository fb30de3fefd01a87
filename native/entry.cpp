// The two ways in: C functions for plain calls, and handlers for XLA's foreign function calls.
#include <cstdio>
#include <new>
#include <stdexcept>
#include <string>

#include "circuits/circuit.h"
#include "derivatives/variation.h"
#include "implicit_call.h"
#include "problem.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace quantumdyn {
namespace {

namespace ffi = xla::ffi;

// As `_Outcome` in quantumdyn/engines/native/library.py.
enum class Outcome : std::uint8_t { kSolved, kRefused, kOutOfMemory, kStopped };

template <class Body>
Outcome guarded(std::string& message, Body body) {
  try {
    const WithoutSubnormals mode;
    body();
    return Outcome::kSolved;
  } catch (const Stopped&) {
    return Outcome::kStopped;
  } catch (const std::bad_alloc&) {
    return Outcome::kOutOfMemory;
  } catch (const std::length_error&) {
    return Outcome::kOutOfMemory;
  } catch (const std::exception& error) {
    message = error.what();
    return Outcome::kRefused;
  }
}

// Its first axis is that of the members.
Buffer as_buffer(const ffi::AnyBuffer& buffer) {
  Type type = Type::kDouble;
  switch (buffer.element_type()) {
    case ffi::DataType::F64:
    case ffi::DataType::C128:
    // Concrete numbers come as pairs of words, which JAX does not round in single precision.
    case ffi::DataType::U32: break;
    case ffi::DataType::F32:
    case ffi::DataType::C64: type = Type::kSingle; break;
    case ffi::DataType::S32: type = Type::kInteger; break;
    default: throw std::invalid_argument("a buffer has a wrong type");
  }
  if (buffer.dimensions().size() == 0) throw std::invalid_argument("a buffer has no members");
  const Index members = buffer.dimensions()[0];
  const Index numbers = static_cast<Index>(buffer.size_bytes()) / (type == Type::kDouble ? 8 : 4);
  return {buffer.untyped_data(), members, members == 0 ? 0 : numbers / members, type};
}

using Words = ffi::Buffer<ffi::S32>;

std::span<const std::int32_t> as_span(const Words& words) {
  return {words.typed_data(), words.element_count()};
}

// Calls `body(inputs, outputs)`.
template <class Body>
ffi::Error run_for_xla(ffi::RemainingArgs operands, ffi::RemainingRets results, Body body) {
  std::string message;
  const Outcome outcome = guarded(message, [&] {
    std::vector<Buffer> inputs;
    std::vector<Buffer> outputs;
    inputs.reserve(operands.size());
    outputs.reserve(results.size());
    for (std::size_t i = 0; i < operands.size(); ++i) {
      inputs.push_back(as_buffer(operands.get<ffi::AnyBuffer>(i).value()));
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      outputs.push_back(as_buffer(*results.get<ffi::AnyBuffer>(i).value()));
    }
    body(inputs, outputs);
  });
  if (outcome == Outcome::kOutOfMemory) {
    return {ffi::ErrorCode::kResourceExhausted, "a solve needs more memory than is free"};
  }
  return outcome == Outcome::kSolved ? ffi::Error::Success() : ffi::Error::InvalidArgument(message);
}

ffi::Error solve_for_xla(Words description, ffi::RemainingArgs operands,
                         ffi::RemainingRets results) {
  return run_for_xla(operands, results, [&](const auto& inputs, const auto& outputs) {
    solve(decode(as_span(description), inputs, outputs), nullptr);
  });
}

ffi::Error differentiate_for_xla(Words description, Words request, ffi::RemainingArgs operands,
                                 ffi::RemainingRets results) {
  return run_for_xla(operands, results, [&](const auto& inputs, const auto& outputs) {
    differentiate(as_span(description), as_span(request), inputs, outputs);
  });
}

// A run and its adjoint differ in the `heading` alone, so that a program holds one description.
ffi::Error run_circuit_for_xla(Words heading, Words circuit, ffi::RemainingArgs operands,
                               ffi::RemainingRets results) {
  return run_for_xla(operands, results, [&](const auto& inputs, const auto& outputs) {
    std::vector<std::int32_t> words;
    for (const auto part : {as_span(heading), as_span(circuit)}) {
      words.insert(words.end(), part.begin(), part.end());
    }
    circuits::perform(words, inputs, outputs, nullptr);
  });
}

template <class Body>
int run_plainly(char* message, std::size_t room, Body body) {
  std::string text;
  const Outcome outcome = guarded(text, body);
  std::snprintf(message, room, "%s", text.c_str());
  return static_cast<int>(outcome);
}

}  // namespace
}  // namespace quantumdyn

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    quantumdyn_handler, quantumdyn::solve_for_xla,
    xla::ffi::Ffi::Bind().Arg<quantumdyn::Words>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(quantumdyn_derivative_handler, quantumdyn::differentiate_for_xla,
                              xla::ffi::Ffi::Bind()
                                  .Arg<quantumdyn::Words>()
                                  .Arg<quantumdyn::Words>()
                                  .RemainingArgs()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(quantumdyn_circuit_handler, quantumdyn::run_circuit_for_xla,
                              xla::ffi::Ffi::Bind()
                                  .Arg<quantumdyn::Words>()
                                  .Arg<quantumdyn::Words>()
                                  .RemainingArgs()
                                  .RemainingRets());

// The inputs are the first of the `buffers`, and the outputs follow.
extern "C" int quantumdyn_solve(const std::int32_t* description, std::size_t length,
                                const quantumdyn::Buffer* buffers, std::size_t inputs,
                                std::size_t outputs, quantumdyn::Monitor* monitor, char* message,
                                std::size_t room) {
  return quantumdyn::run_plainly(message, room, [&] {
    solve(decode({description, length}, std::span(buffers, inputs), {buffers + inputs, outputs}),
          monitor);
  });
}

extern "C" int quantumdyn_circuit(const std::int32_t* description, std::size_t length,
                                  const quantumdyn::Buffer* buffers, std::size_t inputs,
                                  std::size_t outputs, quantumdyn::Monitor* monitor, char* message,
                                  std::size_t room) {
  return quantumdyn::run_plainly(message, room, [&] {
    quantumdyn::circuits::perform({description, length}, {buffers, inputs},
                                  {buffers + inputs, outputs}, monitor);
  });
}

extern "C" void quantumdyn_set_implicit_service(quantumdyn::ImplicitService service) {
  quantumdyn::implicit_service = service;
}

// The widest vectors that this processor has: 0 for the baseline, 1 for AVX2 and 2 for AVX-512.
extern "C" int quantumdyn_vector_level() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? 2 : 1;
#else
  return 0;
#endif
}

#pragma GCC visibility pop
