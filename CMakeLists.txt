cmake_minimum_required(VERSION 3.21)
project(jaxquant LANGUAGES CXX)

option(JAXQUANT_WERROR "Treat compiler warnings as errors" OFF)
option(JAXQUANT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(JAXQUANT_MODEL_INSTRUCTIONS "For tests: model VNNI and AMX in software" OFF)
option(JAXQUANT_HOST_ONLY "Build only the instruction sets that this processor would choose" OFF)
set(JAXQUANT_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for this machine's GPU")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

function(ask_python variable expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib.version; print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()
ask_python(jaxlib_folder "jaxlib.__path__[0]")
ask_python(jaxlib_version "jaxlib.version.__version__")

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE native)
# A fused multiply-add rounds once where the contract rounds twice.
target_compile_options(settings INTERFACE -ffp-contract=off -fno-trapping-math -Wall -Wextra)
if(JAXQUANT_WERROR)
  target_compile_options(settings INTERFACE -Werror)
endif()
target_compile_definitions(settings INTERFACE
  JQ_MODELS_INSTRUCTIONS=$<BOOL:${JAXQUANT_MODEL_INSTRUCTIONS}>)
if(JAXQUANT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(settings INTERFACE ${sanitizers} -Og)
  target_link_options(settings INTERFACE ${sanitizers})
endif()

nanobind_add_module(_native STABLE_ABI NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS native/module.cc)
# The headers take longer to compile than these files, so each folder is one unit.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(folder xla runtime operators plan)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/${folder}/*.cc)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
  target_sources(_native PRIVATE ${sources})
endforeach()
target_include_directories(_native SYSTEM PRIVATE "${jaxlib_folder}/include")
target_compile_definitions(_native PRIVATE
  JQ_VERSION="${SKBUILD_PROJECT_VERSION}" JQ_JAXLIB_VERSION="${jaxlib_version}")
target_link_libraries(_native PRIVATE settings Threads::Threads)

# Compiles kernels for one instruction set, in a namespace of that name. A set that extends
# another, its base, has only the product kernels. One that the compiler lacks is left out.
include(CheckCXXCompilerFlag)
file(GLOB kernel_sources CONFIGURE_DEPENDS native/kernels/*.cc native/kernels/attention/*.cc)
file(GLOB product_sources CONFIGURE_DEPENDS native/kernels/*/*.cc)
list(REMOVE_ITEM product_sources ${kernel_sources})
function(add_instruction_set name base)
  if(name IN_LIST unused_sets)
    return()
  endif()
  if(ARGN)
    list(GET ARGN -1 newest_flag)
    check_cxx_compiler_flag(${newest_flag} compiles_${name})
    if(NOT compiles_${name})
      return()
    endif()
  endif()
  add_library(${name} OBJECT ${product_sources})
  if(name STREQUAL base)
    target_sources(${name} PRIVATE ${kernel_sources})
  endif()
  target_include_directories(${name} PRIVATE native/isa/${name} native/isa/${base})
  target_compile_definitions(${name} PRIVATE JQ_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  # GCC reads the intrinsics for longer than it compiles most of these files. A launcher such as
  # ccache would not cache a file that uses a precompiled header.
  if(NOT name STREQUAL "portable" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"
      AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${name} PRIVATE ${intrinsics})
    if(base STREQUAL "avx512") # The pragmas in its vector.h come too late for such a header.
      target_compile_options(${name} PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
    endif()
  endif()
  target_link_libraries(${name} PRIVATE settings)
  target_link_libraries(_native PRIVATE ${name})
  set_property(SOURCE native/runtime/dispatch.cc APPEND PROPERTY COMPILE_DEFINITIONS JQ_HAS_${name})
endfunction()

# Asks the compiler, since the host's processor says nothing about a cross build.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" targets_x86)
check_cxx_symbol_exists(__aarch64__ "" targets_arm)

if(JAXQUANT_HOST_ONLY AND targets_x86)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -march=native -dM -E -x c++ /dev/null
    OUTPUT_VARIABLE host_macros COMMAND_ERROR_IS_FATAL ANY)
  set(unused_sets avx2 avx_vnni avx512 vnni amx)
  macro(keep_if_host_has name feature)
    if(host_macros MATCHES "__${feature}__")
      list(REMOVE_ITEM unused_sets ${name})
    endif()
  endmacro()
  if(host_macros MATCHES "__AVX512VL__")
    keep_if_host_has(avx512 AVX512VL)
    keep_if_host_has(vnni AVX512VNNI)
    keep_if_host_has(amx AMX_INT8)
  else()
    keep_if_host_has(avx2 AVX2)
    keep_if_host_has(avx_vnni AVXVNNI)
  endif()
endif()

add_instruction_set(portable portable)
if(targets_x86)
  set(intrinsics <immintrin.h>)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 avx2 ${avx2_flags})
  if(NOT JAXQUANT_MODEL_INSTRUCTIONS)
    set(avx_vnni_flags -mavxvnni)
    set(vnni_flags -mavx512vnni)
    set(amx_flags -mavx512vnni -mamx-tile -mamx-int8)
  endif()
  add_instruction_set(avx_vnni avx2 ${avx2_flags} ${avx_vnni_flags})
  add_instruction_set(avx512 avx512 ${avx512_flags})
  add_instruction_set(vnni avx512 ${avx512_flags} ${vnni_flags})
  add_instruction_set(amx avx512 ${avx512_flags} ${amx_flags})
elseif(targets_arm)
  set(intrinsics <arm_neon.h>)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # Code scheduled for an in-order core is faster there, and out-of-order cores hardly mind.
    set(neon_flags -mtune=cortex-a53 -fno-sched-pressure)
    # Otherwise GCC moves so many loads to the top of these loops that their sums spill.
    set_property(SOURCE native/kernels/fused/product.cc
      PROPERTY COMPILE_OPTIONS -mtune=cortex-a55 -fno-sched-pressure)
    # A precompiled header serves only files with its own -mtune.
    set_property(SOURCE native/kernels/fused/product.cc PROPERTY SKIP_PRECOMPILE_HEADERS ON)
    set_property(SOURCE native/kernels/attention/many_rows.cc native/kernels/product/multiply.cc
      PROPERTY COMPILE_OPTIONS -fno-schedule-insns)
  endif()
  add_instruction_set(neon neon ${neon_flags})
  add_instruction_set(dotprod neon -march=armv8.2-a+dotprod)
  add_instruction_set(i8mm neon -march=armv8.2-a+dotprod+i8mm)
endif()

if(JAXQUANT_HOST_ONLY AND (TARGET avx2 OR TARGET avx512 OR TARGET neon))
  # Only tests will choose it here. At this level GCC warns of copies in branches that never run.
  target_compile_options(portable PRIVATE -O1 -w)
endif()

include(native/cuda/build.cmake)

install(TARGETS _native LIBRARY DESTINATION jaxquant)
