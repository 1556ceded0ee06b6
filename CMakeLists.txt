# The CPU back end: one runtime library, and the kernels once for each instruction set.
cmake_minimum_required(VERSION 3.19)
project(greta LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_UNITY_BUILD ON)  # Kernels share templates, and the intrinsics are slow to parse.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
find_package(Threads REQUIRED)

# The kernels are written in the vector extensions of GCC and Clang.
if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  message(FATAL_ERROR "cl.exe cannot build greta's kernels. Add \"C++ Clang tools for Windows\" in "
    "the Visual Studio Installer, and build with the toolset ClangCL.")
endif()

function(greta_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;FLAGS" ${ARGN})
  add_library(greta_${name} MODULE ${ARG_SOURCES})
  # Contraction would let the compiler choose which products round.
  set(flags -Wall -Wextra -ffp-contract=off ${ARG_FLAGS})
  # GCC 12 may give a loop's load the base address 0, conclude that the stores after it are never
  # reached, and drop the calls of that function. These turn off the passes that conclude so.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND flags -fno-ipa-pure-const)
    if(CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 11)
      list(APPEND flags -fno-ipa-modref)
    endif()
  endif()
  if(MSVC)  # Visual Studio's Clang, which takes cl.exe's options unless they are marked as its own
    list(TRANSFORM flags PREPEND "/clang:")
  elseif(MINGW)
    target_link_options(greta_${name} PRIVATE -static)  # Python finds no other DLLs of MinGW's.
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # It does not align the stack for wide vectors there.
      list(APPEND flags -Wa,-muse-unaligned-vector-move)
    endif()
  endif()
  target_compile_options(greta_${name} PRIVATE ${flags})
  set_target_properties(greta_${name} PROPERTIES PREFIX lib)
  install(TARGETS greta_${name} DESTINATION greta/lib)
endfunction()

# An editable install compares these digests with the checkout's, to notice stale libraries.
file(GLOB sources RELATIVE ${CMAKE_SOURCE_DIR}/src/greta src/greta/*/cpu/*.cpp src/greta/*/cpu/*.h)
foreach(source ${sources})
  file(SHA256 ${CMAKE_SOURCE_DIR}/src/greta/${source} digest)
  string(APPEND digests "${digest} ${source}\n")
endforeach()
file(WRITE ${CMAKE_BINARY_DIR}/sources.txt "${digests}")
install(FILES ${CMAKE_BINARY_DIR}/sources.txt DESTINATION greta/lib)

greta_library(runtime SOURCES src/greta/drivers/cpu/runtime.cpp)
target_link_libraries(greta_runtime PRIVATE Threads::Threads)

# Argument structs, weight formats and the interpreter's ops are declared in Python alone.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -B -c
    "import sys; from greta.kernels.cpu import header; header.write(sys.argv[1])"
    ${CMAKE_BINARY_DIR}/generated.h
  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}/src
  COMMAND_ERROR_IS_FATAL ANY)
include_directories(${CMAKE_BINARY_DIR})

file(GLOB kernels CONFIGURE_DEPENDS src/greta/kernels/cpu/*.cpp)
greta_library(kernels_portable SOURCES ${kernels})
# On macOS, the target may be another than the machine's own.
set(processor ${CMAKE_SYSTEM_PROCESSOR} ${CMAKE_OSX_ARCHITECTURES})
list(GET processor -1 processor)
if(processor MATCHES "x86_64|AMD64|amd64")
  set(avx2 -DGRETA_AVX2 -mavx2 -mfma -mf16c)
  greta_library(kernels_avx2 SOURCES ${kernels} FLAGS ${avx2})
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavx512bf16 knows_avx512)
  if(knows_avx512)
    set(avx512 -DGRETA_AVX512 -mavx512f -mavx512bw -mavx512vnni -mavx512bf16)
    # GCC 12 warns of its own header.
    greta_library(kernels_avx512 SOURCES ${kernels} FLAGS ${avx2} ${avx512} -Wno-uninitialized)
    target_compile_definitions(greta_runtime PRIVATE GRETA_AVX512)
  endif()
elseif(processor MATCHES "aarch64|arm64|ARM64")
  greta_library(kernels_neon SOURCES ${kernels} FLAGS -DGRETA_NEON)
endif()
