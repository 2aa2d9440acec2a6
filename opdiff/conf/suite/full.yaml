# @package _global_
suite: full
