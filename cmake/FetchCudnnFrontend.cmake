# Downloads cudnn-frontend's headers into the build folder, and sets TPKIT_CUDNN_FRONTEND_DIR.
# One wheel is pinned whatever the machine, since only its headers are used.

function(tpkit_fetch_cudnn_frontend version sha256)
  set(folder ${PROJECT_BINARY_DIR}/cudnn-frontend-${version})
  if(NOT EXISTS ${folder}/include/cudnn_frontend.h)
    set(pin "nvidia-cudnn-frontend==${version} --hash=sha256:${sha256}")
    file(WRITE ${folder}/requirements.txt "${pin}\n")
    execute_process(
      COMMAND python3 -m pip download --quiet --no-deps --only-binary :all: --python-version 3.11
              --platform manylinux_2_28_x86_64 --requirement requirements.txt
      WORKING_DIRECTORY ${folder} RESULT_VARIABLE status ERROR_VARIABLE errors OUTPUT_QUIET)
    if(NOT status EQUAL 0)
      message(WARNING "pip did not fetch cudnn-frontend, so attention will not use cuDNN: "
                      "${status}\n${errors}")
      return()
    endif()
    file(GLOB wheel ${folder}/*.whl)
    file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${folder} PATTERNS "include/*")
    file(REMOVE ${wheel})
  endif()
  set(TPKIT_CUDNN_FRONTEND_DIR ${folder}/include PARENT_SCOPE)
endfunction()

tpkit_fetch_cudnn_frontend(1.35.1 fde19f36d52b93a2a99f01b7d6f3226a7bb1b36a82f27e7e044d261683a263a2)
