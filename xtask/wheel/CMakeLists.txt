# What `pip install` runs. The installation becomes the wheel's data, which pip lays under the environment.
cmake_minimum_required(VERSION 3.16)
project(farside NONE)
install(CODE "
    execute_process(COMMAND cargo xtask install --prefix [==[${SKBUILD_DATA_DIR}]==]
                    WORKING_DIRECTORY [==[${PROJECT_SOURCE_DIR}/../..]==] RESULT_VARIABLE status)
    if(NOT status EQUAL 0)
        message(FATAL_ERROR \"cargo xtask install failed (\${status}); Farside needs Rust 1.94 or later, and a C compiler\")
    endif()")
