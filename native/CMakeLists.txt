cmake_minimum_required(VERSION 3.25)
project(shunter_native LANGUAGES CXX)
