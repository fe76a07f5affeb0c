# The kernels alone, as one library for each instruction set:  cmake -S csrc -B build/kernels && cmake --build build/kernels
cmake_minimum_required(VERSION 3.18)
project(translution_kernels LANGUAGES CXX)

option(TRANSLUTION_SANITIZE "Build the kernels with AddressSanitizer" OFF)

if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels need GCC or Clang on a POSIX system, not ${CMAKE_CXX_COMPILER_ID} on ${CMAKE_SYSTEM_NAME}")
endif()
find_package(Threads REQUIRED)

# No flag depends on the building machine, so a library runs wherever its instruction set does. macOS loads .so too.
function(add_kernels name)
  add_library(${name} MODULE kernels.cpp)
  set_target_properties(${name} PROPERTIES PREFIX "lib" SUFFIX ".so" CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON
    CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}>")
  target_compile_options(${name} PRIVATE -O2 -Wall -Wextra -ffp-contract=fast -ftree-vectorize ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads)
  if(TRANSLUTION_SANITIZE)
    target_compile_options(${name} PRIVATE -O1 -g1 -fsanitize=address)
    target_link_options(${name} PRIVATE -fsanitize=address)
  endif()
endfunction()

add_kernels(baseline)  # SSE2 on x86-64, and NEON on arm64

# This asks the compiler, so a cross build gets its target's answer. A universal build for macOS gets the baseline alone.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86_64)
if(TARGETS_X86_64)
  add_kernels(avx2 -mavx2 -mfma)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavx512bf16 HAS_BFLOAT16)
  check_cxx_compiler_flag(-mamx-bf16 HAS_TILES)
  add_kernels(avx512 -mavx512f -mavx512dq -mavx512bw -mavx2 -mfma $<$<BOOL:${HAS_BFLOAT16}>:-mavx512bf16>
    $<$<BOOL:${HAS_TILES}>:-mamx-tile> $<$<BOOL:${HAS_TILES}>:-mamx-bf16>)
endif()
