# The native engine: one shared library for each instruction set, of which the package loads the
# widest that the processor has. They use no Python API, so one wheel serves every Python.
cmake_minimum_required(VERSION 3.18)
project(quantumdyn LANGUAGES CXX)

set(QUANTUMDYN_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
option(QUANTUMDYN_STRICT "Treat warnings as errors" OFF)
set(all_levels baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  list(PREPEND all_levels avx512 avx2)
  # jaxlib needs more than this. Without it GCC 12 can crash on comparisons of vectors.
  set(baseline_options -msse4.2)
endif()
set(QUANTUMDYN_LEVELS "${all_levels}" CACHE STRING "The instruction sets to build for")
# Few processors lack AVX2, so beside it the baseline is built quickly rather than well.
if(avx2 IN_LIST QUANTUMDYN_LEVELS)
  list(APPEND baseline_options -O1)
endif()
set(avx2_options -mavx2 -mfma)
set(avx512_options -mavx512f -mavx512dq -mfma)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)

# Fused multiply-adds are allowed, and nothing else that changes a result.
add_compile_options(-ffp-contract=fast -fno-math-errno -Wall -Wextra -Wshadow)
if(QUANTUMDYN_STRICT)
  add_compile_options(-Werror)
endif()
if(QUANTUMDYN_SANITIZE)
  add_compile_options(-fsanitize=${QUANTUMDYN_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${QUANTUMDYN_SANITIZE})
endif()

add_library(common OBJECT
  native/entry.cpp native/problem.cpp native/program.cpp native/survey.cpp native/threads.cpp
  native/derivatives/kicks.cpp native/derivatives/partials.cpp native/derivatives/request.cpp
  native/circuits/circuit.cpp native/circuits/fusion.cpp native/circuits/schedule.cpp)
set_target_properties(common PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(common SYSTEM PRIVATE "${jaxlib}/include")

# The gate kernels share nothing with the solvers' kernels, so they compile beside them.
set_source_files_properties(native/circuits/perform.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

foreach(level IN LISTS QUANTUMDYN_LEVELS)
  add_library(${level} MODULE
    native/solve.cpp native/derivatives/differentiate.cpp native/circuits/perform.cpp)
  target_compile_options(${level} PRIVATE ${${level}_options})
  target_link_libraries(${level} PRIVATE common Threads::Threads)
  set_target_properties(${level} PROPERTIES PREFIX "lib" SUFFIX ".so")
  # As one unit, so that the kernels that both use are compiled once.
  set_target_properties(${level} PROPERTIES UNITY_BUILD ON)
  # A package of its own, so that it is found from a clone's folder too.
  install(TARGETS ${level} DESTINATION quantumdyn_native)
endforeach()
