cmake_minimum_required(VERSION 3.16)
project(app CXX)

find_package(cofab 0.1 REQUIRED)
add_executable(app app.cpp)
target_link_libraries(app PRIVATE cofab::cofab)
