# @package _global_
mode: replay
dump: false
