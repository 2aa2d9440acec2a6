# @package _global_
suite: library
