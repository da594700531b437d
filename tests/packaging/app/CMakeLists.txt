cmake_minimum_required(VERSION 3.16)
project(app CXX)

find_package(cofab 0.2 REQUIRED)
add_library(code OBJECT app.cpp)
target_link_libraries(code PRIVATE cofab::cofab)

add_executable(app $<TARGET_OBJECTS:code>)
target_link_libraries(app PRIVATE cofab::cofab)
add_executable(shared-app $<TARGET_OBJECTS:code>)
target_link_libraries(shared-app PRIVATE cofab::shared)
