# Adds the CUDA kernels to the extension. The runtime is linked statically and opens the driver only
# when it is used, so the extension loads on any machine.
#
# nvcc is called directly, since enable_language() ends the whole build if nvcc does not suit.
string(TOUPPER "${JAXQUANT_CUDA}" cuda_choice)
if(NOT cuda_choice OR (cuda_choice STREQUAL "AUTO" AND CMAKE_CROSSCOMPILING))
  return()
endif()

if(NOT DEFINED JAXQUANT_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities RESULT_VARIABLE has_no_driver ERROR_QUIET)
  if(has_no_driver)
    set(capabilities "")
  endif()
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${capabilities}")
  string(REPLACE "." "" JAXQUANT_CUDA_ARCHITECTURES "${capabilities}")
  list(REMOVE_DUPLICATES JAXQUANT_CUDA_ARCHITECTURES)
  if(cuda_choice STREQUAL "AUTO")
    if(NOT capabilities MATCHES "7\\.5|[89]\\.|[0-9][0-9]\\.")
      message(STATUS "Building without the CUDA kernels: there is no NVIDIA GPU from Turing on")
      return()
    endif()
  endif()
endif()

# SASS for each architecture, and PTX that a driver can compile for any other from `oldest` on.
function(choose_architectures variable oldest)
  set(flags "")
  foreach(architecture IN LISTS JAXQUANT_CUDA_ARCHITECTURES)
    if(NOT architecture LESS oldest)
      if(architecture EQUAL 90)
        set(architecture 90a) # with the instructions that only Hopper has
      endif()
      list(APPEND flags -gencode=arch=compute_${architecture},code=sm_${architecture})
    endif()
  endforeach()
  list(APPEND flags -gencode=arch=compute_${oldest},code=compute_${oldest})
  set(${variable} ${flags} PARENT_SCOPE)
endfunction()
choose_architectures(from_turing 75)
choose_architectures(from_ampere 80)
# Denormals are flushed, as XLA has them on the CPU.
set(cuda_flags -std=c++17 -O3 --fmad=false --ftz=true -DJQ_ISA=cuda
  -ccbin=${CMAKE_CXX_COMPILER} -Xcompiler=-fPIC,-fvisibility=hidden
  -I${PROJECT_SOURCE_DIR}/native -I${PROJECT_SOURCE_DIR}/native/isa/portable)
if(JAXQUANT_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings -Xcompiler=-Wall,-Wextra,-Werror)
endif()

# The nvcc on the path may be a link or a script, so it is asked where its toolkit is.
find_program(JAXQUANT_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
execute_process(COMMAND ${JAXQUANT_NVCC} --dryrun -c none.cu ERROR_VARIABLE steps OUTPUT_QUIET)
if(steps MATCHES "TOP=([^\n]+)")
  set(CUDAToolkit_ROOT ${CMAKE_MATCH_1})
  find_package(CUDAToolkit 12 QUIET)
endif()
set(cuda_problem "nvcc 12 or newer was not found")
if(TARGET CUDA::cudart_static AND CUDAToolkit_NVCC_EXECUTABLE)
  file(WRITE ${CMAKE_BINARY_DIR}/cuda_check.cu "#include \"cuda/walk.cuh\"\n")
  execute_process(
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${from_turing} ${cuda_flags} -c cuda_check.cu
    WORKING_DIRECTORY ${CMAKE_BINARY_DIR}
    RESULT_VARIABLE failed ERROR_VARIABLE cuda_problem)
  if(NOT failed)
    set(cuda_problem "")
  endif()
endif()
if(NOT cuda_problem STREQUAL "" OR failed)
  if(NOT cuda_choice STREQUAL "AUTO")
    message(FATAL_ERROR "JAXQUANT_CUDA is ${JAXQUANT_CUDA}, but: ${cuda_problem}")
  endif()
  message(STATUS "Building without the CUDA kernels: ${cuda_problem}")
  return()
endif()

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cu)
foreach(source IN LISTS cuda_sources)
  cmake_path(GET source FILENAME name)
  set(object ${CMAKE_BINARY_DIR}/${name}.o)
  set(architectures ${from_turing})
  if(source MATCHES "/(products|attention)/[^/]*$")
    set(architectures ${from_ampere})
  endif()
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${CUDAToolkit_NVCC_EXECUTABLE} ${architectures} ${cuda_flags}
      -MD -MF ${object}.d -c ${source} -o ${object})
  target_sources(_native PRIVATE ${object})
endforeach()
file(GLOB_RECURSE cuda_handlers CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cc)
target_sources(_native PRIVATE ${cuda_handlers})
set_property(SOURCE native/module.cc APPEND PROPERTY COMPILE_DEFINITIONS JQ_HAS_cuda)
target_link_libraries(_native PRIVATE CUDA::cudart_static)
