# @package _global_
mode: list
dump: false
