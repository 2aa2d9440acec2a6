# @package _global_
suite: grid
