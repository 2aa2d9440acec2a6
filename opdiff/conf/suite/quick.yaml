# @package _global_
suite: quick
