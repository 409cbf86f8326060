cmake_minimum_required(VERSION 3.24)
project(own_pass LANGUAGES CXX)

find_package(ortopt 0.1 REQUIRED)
add_executable(own_pass main.cc)
target_link_libraries(own_pass PRIVATE ortopt::ortopt)
