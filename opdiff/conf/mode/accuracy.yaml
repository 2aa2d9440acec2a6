# @package _global_
mode: accuracy
dump: false
